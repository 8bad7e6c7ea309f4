"""A kit for DRA drivers."""
