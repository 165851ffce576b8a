"""A private language model server for one household."""

__version__ = "1.2.0"
