"""The critical Xids of this boot. NVML reports each only once, so they are kept on disk."""

import time
from pathlib import Path

import msgspec
import structlog

from bayplan.hardware.this_boot import BootRecords

log = structlog.get_logger()


class _Xid(msgspec.Struct, frozen=True):
    number: int
    at: float
    """Seconds since the boot."""


class XidLog:
    """The last Xid of each GPU. Deleting a GPU's file forgets it. The methods block."""

    def __init__(self, state_dir: Path | None) -> None:
        self._files = BootRecords(state_dir, "xids", _Xid)
        self._unsaved: dict[str, _Xid] = {}

    def add(self, uuid: str, number: int) -> None:
        self._unsaved[uuid] = _Xid(number, time.monotonic())
        try:
            if self._files.path(uuid):
                self._files.save(uuid, self._unsaved[uuid])
                del self._unsaved[uuid]
        except OSError as error:
            log.warning("an Xid was not saved, so a restart will forget it", error=str(error))

    def current(self, lasting: float | None, ignored: tuple[int, ...]) -> dict[str, int]:
        """By UUID: those of the last `lasting` seconds, or of the whole boot."""
        now = time.monotonic()
        return {
            uuid: xid.number
            for uuid, xid in (self._files.load() | self._unsaved).items()
            if xid.number not in ignored and not (lasting and now - xid.at >= lasting)
        }
