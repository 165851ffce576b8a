"""Running models: their processes, and the memory, prompt cache and CPU that they share."""
