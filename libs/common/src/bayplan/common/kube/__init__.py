"""The Kubernetes API: a small client, one list-watch loop, and the few fields that bayplan reads."""
