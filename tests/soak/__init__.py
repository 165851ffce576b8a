"""`make soak`: a bounded, mixed load on a loopback server. docs/reliability.md gives the method."""
