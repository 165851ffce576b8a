"""POST /markdown's rendering."""
