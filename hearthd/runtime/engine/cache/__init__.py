"""The prompt cache, in RAM and on disk."""
