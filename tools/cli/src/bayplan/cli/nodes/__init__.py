"""What the nodes report, and the ways to read it."""
