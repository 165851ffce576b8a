"""The routes: one Blueprint for each dialect."""
