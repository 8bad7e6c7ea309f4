"""Gives libs/scheduling its nodes: those of a `live` cluster, or one `empty` machine."""
