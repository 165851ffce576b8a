"""Turns the files in a request into text and pictures."""
