"""A model's own process. Nothing else imports llama_cpp."""
