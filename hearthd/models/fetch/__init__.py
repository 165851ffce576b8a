"""Downloads from the hub, in a child process."""
