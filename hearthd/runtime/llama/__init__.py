"""Calls into llama.cpp."""

from hearthd.runtime.llama import libraries

libraries.choose()  # Importing llama_cpp loads them, so this must come first.
