"""Keeps each node's pods, policy, usage and topology current."""
