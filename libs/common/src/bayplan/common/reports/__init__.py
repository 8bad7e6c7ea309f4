"""Reports: each node service's state, on its unix socket and streamed to the informer."""
