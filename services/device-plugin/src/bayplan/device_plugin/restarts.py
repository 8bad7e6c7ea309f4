"""Keeps a restarted container off a stranger's device.

Kubelet calls Allocate once, and gives the same answer to the container at every start: paths, or
CDI names that stand for paths. After a replug another device can be at those paths. So where a
device can move, kubelet is told to ask before each start, and retries a start that is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bayplan.device_plugin.holders import Holding
from bayplan.device_plugin.offers import Served
from bayplan.hardware.host import Host
from bayplan.node.holder_watch import UNPLUGGED
from bayplan.node.ledger.ledger import Ledger
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.twins import TWIN


@dataclass(frozen=True)
class RestartGuard:
    """Says whether a holder's container would get its own device if it started now."""

    served: Mapping[str, Served]
    ledger: Ledger
    sysroot: Path

    def awaits_a_device(self, resource: str) -> bool:
        """Whether a pod holds one that is missing. After a restart, nothing says if it can move."""
        return any(self._last_paths(k) for k in self.ledger.only_held if k.resource == resource)

    def refusal(self, holding: Holding) -> str:
        """Why the container must not start now; empty if it may."""
        served, host = self.served.get(holding.given.resource), Host(self.sysroot)
        for key in sorted(holding.given.keys):
            if served and (reason := served.withheld.get(key.id)):
                return reason
            if self._last_paths(key) and not self._is_edited_away(key):
                return UNPLUGGED
            if holding.host_paths and served and (device := served.found.get(key.id)):
                if device.fault == TWIN:
                    return f"{TWIN}. Without CDI, the container starts once the second is unplugged"
                if any(host.resolve(link) != real for link, real in device.links.items()):
                    return "its link has just moved"
        return self.stale_path(holding)

    def stale_path(self, holding: Holding) -> str:
        """Says so if the holder is given a path that is no longer its device's."""
        return self._left_by_replug(holding) or self._remade_after_edit(holding)

    def _left_by_replug(self, holding: Holding) -> str:
        served = self.served.get(holding.given.resource)
        if not (served and holding.host_paths and served.may_move):
            return ""
        devices = [served.found.get(key.id) for key in holding.given.keys]
        if not all(device and not device.lost and device.fault != TWIN for device in devices):
            return ""
        paths = {node.host_path for device in filter(None, devices) for node in device.nodes}
        # An edit may add paths or take some away, but only a move does both.
        if not (left := holding.host_paths - paths) or paths <= holding.host_paths:
            return ""
        return (
            f"it is no longer at {min(left)}, which kubelet gives this pod for life; "
            "the pod must be replaced, unless it gets its devices through CDI"
        )

    def _remade_after_edit(self, holding: Holding) -> str:
        """No source says what is at the path now. A node older than the pod is still the same."""
        for key in filter(self._is_edited_away, sorted(holding.given.keys)):
            is_only_paths = self.ledger.only_held[key].hardware <= holding.host_paths
            if is_only_paths or not holding.started:
                continue
            for path in self._last_paths(key):
                node = Host(self.sysroot).stat(path)
                # chmod changes only the one time, and a write to a tty only the other.
                if not node or min(node.st_ctime, node.st_mtime) > holding.started + 1:
                    return (
                        f"{path} was unplugged after this pod started, and the device plugin no "
                        "longer follows it; the pod must be replaced"
                    )
        return ""

    def _is_edited_away(self, key: DeviceKey) -> bool:
        """Whether a held device is missing because of an edit, and so may well be plugged in."""
        record, served = self.ledger.only_held.get(key), self.served.get(key.resource)
        digest = served.entry.resource.source_digest if served else None
        return record is not None and record.origin != digest

    def _last_paths(self, key: DeviceKey) -> list[str]:
        """Where a held device was before it went missing. Empty for an id of another plugin."""
        record = self.ledger.only_held.get(key)
        return sorted(name for name in record.hardware if name.startswith("/")) if record else []
