"""Small records in the state folder that hold until the machine reboots, for all its services."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

import structlog

from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError

T = TypeVar("T")
log = structlog.get_logger()


@cache
def boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class BootRecords(Generic[T]):
    """A folder with a file for each key, so that two writers need no lock. The methods block.

    Without a state folder there are no records, and nothing is written.
    """

    def __init__(self, state_dir: Path | None, kind: str, schema: type[T]) -> None:
        self._folder = state_dir / kind if state_dir else None
        self._kind = kind
        self._schema = schema

    def load(self) -> dict[str, T]:
        found = {}
        for path in sorted(self._folder.glob("*.json")) if self._folder else ():
            try:
                by_boot = self._file(path).load() or {}
            except (DamagedCheckpointError, OSError) as error:
                log.warning("a record was not read", error=str(error))
                continue
            if boot_id() in by_boot:
                found[unquote(path.stem)] = by_boot[boot_id()]
        return found

    def path(self, key: str) -> Path | None:
        return self._folder and self._folder / f"{quote(key, safe='')}.json"

    def save(self, key: str, value: T) -> None:
        """Raises OSError."""
        if path := self.path(key):
            self._file(path).save({boot_id(): value}, durable=False)

    def remove(self, key: str) -> None:
        if path := self.path(key):
            path.unlink(missing_ok=True)

    def _file(self, path: Path) -> Checkpoint[dict[str, T]]:
        return Checkpoint(path, dict[str, self._schema], kind=self._kind)  # type: ignore[name-defined]
