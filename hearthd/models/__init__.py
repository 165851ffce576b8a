"""Finds model files, and runs each model in a child process."""
