"""The Kubernetes API: a small client, one list-watch loop, and the fields that bayplan reads."""
