"""Runs the model: scheduling, the prompt cache, sampling and drafts."""
