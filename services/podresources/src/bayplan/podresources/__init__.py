"""Answers who holds what on one node."""
