"""Which held devices have been healthy under their resource's present source and probe.

A mistyped vendor or probe makes devices look lost on every node at once. So only a device that
fails while its resource stays as it is may cost a pod.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from bayplan.hardware.catalog import Entry
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.digests import health_digest
from bayplan.hardware.inventory.saved import SavedCopy
from bayplan.node.ledger.records import DeviceKey


class SeenHealthy:
    """Remembers, across restarts, under which keys each held device was last healthy."""

    def __init__(self, path: Path) -> None:
        self._file = SavedCopy(path, dict[str, dict[str, str]], kind="devices-seen-healthy")
        self._saved: dict[str, dict[str, str]] = {}
        """By resource and id, for the resources that evict."""
        self._seen: dict[DeviceKey, str] = {}
        """The digest of its resource when the device was last healthy."""
        self._digests: dict[str, str] = {}
        self._entries: Mapping[str, Entry] = {}

    async def load(self) -> None:
        self._saved = await self._file.load() or {}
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
            await self._file.save(self._saved)


def _digest(entry: Entry) -> str:
    return health_digest(entry.resource.source, entry.resource.probe)
