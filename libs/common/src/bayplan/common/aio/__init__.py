"""Helpers for asyncio: values that change, supervised tasks, retries, and watches on files."""
