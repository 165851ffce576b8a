"""Set-up, packaging and documentation commands. The Makefile names them."""
