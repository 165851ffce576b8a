"""What crosses between the web process and a model's process. All of it is plain data."""
