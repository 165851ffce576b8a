"""A private language model server for one household."""

__version__ = "1.3.0"
