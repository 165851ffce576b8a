"""The models that the owner keeps: their names, files and options."""
