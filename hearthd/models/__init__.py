"""Model files: finding, downloading and converting them, and the catalog of their names."""
