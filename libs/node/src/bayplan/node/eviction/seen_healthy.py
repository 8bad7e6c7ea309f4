"""Which held devices have been healthy under their resource's present source and probe.

A mistyped vendor or probe makes devices look lost on every node at once. So only a device that
fails while its resource stays as it is may cost a pod.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import structlog

from bayplan.common.aio.tasks import to_thread_whole
from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError
from bayplan.hardware.catalog import Entry
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.digests import health_digest
from bayplan.node.ledger.records import DeviceKey

log = structlog.get_logger()


class SeenHealthy:
    """Remembers, across restarts, under which keys each held device was last healthy."""

    def __init__(self, path: Path) -> None:
        self._file = Checkpoint(path, dict[str, dict[str, str]], kind="devices-seen-healthy")
        self._saved: dict[str, dict[str, str]] = {}
        """By resource and id, for the resources that evict."""
        self._seen: dict[DeviceKey, str] = {}
        """The digest of its resource when the device was last healthy."""
        self._digests: dict[str, str] = {}
        self._entries: Mapping[str, Entry] = {}

    async def load(self) -> None:
        try:
            stored = await asyncio.to_thread(self._file.load)
            self._saved = stored or {}
        except DamagedCheckpointError as error:
            log.error("it is not known which devices were healthy", error=str(error))
        self._seen = {
            DeviceKey(name, id_): digest
            for name, devices in self._saved.items()
            for id_, digest in devices.items()
        }

    def note(self, held: Mapping[DeviceKey, Device | None], entries: Mapping[str, Entry]) -> None:
        if entries is not self._entries:
            self._entries = entries
            self._digests = {name: _digest(entry) for name, entry in entries.items()}
        # A resource may be missing for a while at a start, and so may all holders.
        waiting = {key: seen for key, seen in self._seen.items() if key.resource not in entries}
        self._seen = (waiting if held else self._seen) | {
            key: self._digests[key.resource]
            if device and device.healthy
            else self._seen.get(key, "")
            for key, device in held.items()
        }

    def since_last_edit(self, key: DeviceKey) -> bool:
        return self._seen.get(key) == self._digests[key.resource]

    async def save(self) -> None:
        wanted = defaultdict[str, dict[str, str]](dict)
        for (name, id_), digest in self._seen.items():
            entry = self._entries.get(name)
            if entry.resource.on_loss.action == "evict" if entry else name in self._saved:
                wanted[name][id_] = digest
        if wanted != self._saved:
            self._saved = dict(wanted)
            try:
                self._file.path.parent.mkdir(parents=True, exist_ok=True)
                await to_thread_whole(lambda: self._file.save(self._saved))
            except OSError as error:
                log.warning("cannot record which devices are healthy", error=str(error))


def _digest(entry: Entry) -> str:
    return health_digest(entry.resource.source, entry.resource.probe)
