"""HTTP plumbing that knows no dialect."""
