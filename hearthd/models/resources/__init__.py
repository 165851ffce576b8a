"""What the models share: memory, the prompt cache and the CPU."""
