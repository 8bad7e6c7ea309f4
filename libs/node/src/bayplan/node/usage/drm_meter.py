"""Measures an AMD or Intel GPU from what its driver writes in /proc/PID/fdinfo.

A *client* is one opening of the card's device node. Several descriptors, in several processes, can
stand for it. The kernel's Documentation/gpu/drm-usage-stats.rst has the keys.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from bayplan.node.containers.cgroups import Container
from bayplan.node.usage.meter import Processes
from bayplan.node.usage.processes import open_files

Fdinfo = Mapping[str, str]
_OWN_MEMORY = "(vram|local)[0-9]*"
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}
_INTEGRATED_INTEL = "0000:00:02.0"


class DrmMeter:
    """Measures one card. It holds nothing open, and keeps the counters between calls to `busy`."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._earlier: tuple[int, dict[str, Fdinfo]] | None = None

    def memory(self, processes: Processes) -> dict[Container, int] | None:
        if self._address == _INTEGRATED_INTEL:
            return None
        return {each: memory_of(clients) for each, clients in self._clients(processes).items()}

    def busy(self, processes: Processes) -> dict[Container, float] | None:
        now, found = time.monotonic_ns(), self._clients(processes)
        by_id = {client["drm-client-id"]: client for each in found.values() for client in each}
        earlier, self._earlier = self._earlier, (now, by_id)
        if not earlier:
            return None
        then, before = earlier
        return {each: busy_of(clients, before, now - then) for each, clients in found.items()}

    def close(self) -> None:
        pass

    def _clients(self, processes: Processes) -> dict[Container, list[Fdinfo]]:
        """Each client once. One that several pods have open is nobody's."""
        openers: dict[str, dict[Container, Fdinfo]] = defaultdict(dict)
        for pid, container in processes.items():
            for info in read_fdinfo(pid):
                if info.get("drm-pdev") == self._address and "drm-client-id" in info:
                    openers[info["drm-client-id"]][container] = info
        clients = defaultdict(list)
        for each in openers.values():
            if len({container.pod_uid for container in each}) == 1:
                clients[min(each)].append(each[min(each)])
        return clients


def read_fdinfo(pid: int) -> Iterator[Fdinfo]:
    for descriptor in open_files(pid, starting="/dev/"):
        with suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text(errors="replace")
            yield dict(re.findall(r"(?m)^(drm-[^:\s]+):\s*(.*?)\s*$", text))


def memory_of(clients: list[Fdinfo]) -> int:
    """A buffer that clients share shows in each, so only the largest shared amount counts."""

    def size(client: Fdinfo, kind: str) -> int:
        keys = (key for key in client if re.fullmatch(f"drm-{kind}-{_OWN_MEMORY}", key))
        amounts = (client[key].partition(" ") for key in keys)
        return sum(int(number) * _UNITS[unit] for number, _, unit in amounts)

    # Before Linux 6.13, amdgpu has only the key drm-memory.
    resident = [size(each, "resident") or size(each, "memory") for each in clients]
    shared = [min(size(each, "shared"), has) for each, has in zip(clients, resident, strict=True)]
    return sum(resident) - sum(shared) + max(shared, default=0)


def busy_of(clients: list[Fdinfo], before: Mapping[str, Fdinfo], nanoseconds: int) -> float:
    """The busiest engine's part of the time. Most drivers count nanoseconds, and xe cycles."""
    engines: dict[str, float] = defaultdict(float)
    for client in clients:
        old = before.get(client["drm-client-id"], client)
        rise = {
            key: int(client[key].split()[0]) - int(old.get(key, client[key]).split()[0])
            for key in client
            if re.match("drm-(engine|cycles|total-cycles)-", key)
        }
        for key, amount in rise.items():
            if not (counter := re.fullmatch("drm-(engine|cycles)-(?!capacity-)(.+)", key)):
                continue
            unit, engine = counter.groups()
            span = nanoseconds if unit == "engine" else rise.get(f"drm-total-cycles-{engine}", 0)
            if span > 0:
                engines[engine] += (
                    amount / span / int(client.get(f"drm-engine-capacity-{engine}", 1))
                )
    return min(max([0.0, *engines.values()]), 1.0)
