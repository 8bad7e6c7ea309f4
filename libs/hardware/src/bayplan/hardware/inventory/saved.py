"""Copies in the state folder, from which a service starts when their origin fails it."""

import asyncio
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError

T = TypeVar("T")
log = structlog.get_logger()


class SavedCopy(Generic[T]):
    """A copy that cannot be read or written is logged, and the service does without it."""

    def __init__(self, path: Path, schema: type[T], *, kind: str) -> None:
        self._file = Checkpoint(path, schema, kind=kind)
        self._saved: T | None = None

    async def load(self) -> T | None:
        try:
            self._saved = await asyncio.to_thread(self._file.load)
        except (DamagedCheckpointError, OSError) as error:
            log.warning("a saved copy was not read", file=str(self._file.path), error=str(error))
        return self._saved

    async def save(self, value: T) -> None:
        if value == self._saved:
            return
        try:
            await asyncio.to_thread(self._file.save, value)
        except OSError as error:
            log.warning("a copy was not saved", file=str(self._file.path), error=str(error))
        else:
            self._saved = value
