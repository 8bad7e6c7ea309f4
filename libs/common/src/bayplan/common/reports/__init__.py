"""Reports: each node service's state, on its unix socket and mirrored to Redis."""
