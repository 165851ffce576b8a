"""From JSON schemas and GBNF to token masks."""
