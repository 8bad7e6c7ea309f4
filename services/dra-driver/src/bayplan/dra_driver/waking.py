"""Waits on several values at once."""

from collections.abc import AsyncIterator
from typing import Any

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import first_of


async def changes_of(*values: Latest[Any]) -> AsyncIterator[None]:
    """Yields at once, then after any of them changes. A change during the loop's body is kept."""
    while True:
        seen = [each.version for each in values]
        yield
        await first_of(*(each.changed(at) for each, at in zip(values, seen, strict=True)))
