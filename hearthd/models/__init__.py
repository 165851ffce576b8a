"""Turns what the user named with --model into a checked GGUF file on disk."""
