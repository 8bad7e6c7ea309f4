"""Fixtures and helpers that the tests and benchmarks share."""
