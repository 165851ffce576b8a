"""Calls into llama.cpp."""
