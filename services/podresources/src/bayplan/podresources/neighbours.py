"""Follows everything but kubelet's socket: the node's pods and the other services' reports."""

import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import Freshness, Machine
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.reports.reader import ReportFollower
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED, STALE
from bayplan.node.containers.cgroups import Cgroups
from bayplan.node.holdings.merge import Knowledge
from bayplan.node.pods import NodePods

SERVICES = ("device-plugin", "dra-driver", "orm")
WATCH_LAG_SECONDS = 10.0
"""A pod's cgroup that a working watch has not explained in this time is an orphan."""


class Neighbours:
    """What the API server and the other node services know, kept current once started."""

    def __init__(
        self, run_dir: Path, cgroups: Cgroups, pods: NodePods | None, machine: Machine
    ) -> None:
        self._followers = {service: ReportFollower(run_dir, service) for service in SERVICES}
        self._cgroups = cgroups
        self._pods = pods
        self._machine = machine
        self._explained: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._connected_at = time.monotonic()
        self._inputs: list[Latest[Any]] = [each.view for each in self._followers.values()]
        if pods:
            self._inputs += [pods.changes, pods.connected]

    def start(self, tasks: Supervisor, on_change: Callable[[], None]) -> None:
        async def relay() -> None:
            async for _ in changes_of(*self._inputs):
                on_change()

        for service, follower in self._followers.items():
            tasks.start(f"follow-{service}", follower.run)
        if self._pods:
            tasks.start("watch-pods", self._pods.run)
        tasks.start("relay-changes", relay)

    async def first_news(self) -> None:
        """Until every source that is deployed has been heard."""
        for follower in self._followers.values():
            await follower.view.until(lambda view: view.freshness != STALE)
        if self._pods:
            await self._pods.synced.until(bool)

    @property
    def version(self) -> Hashable:
        return tuple(latest.version for latest in self._inputs)

    def report(self, service: str) -> Report:
        """A stale report still counts: what a stopped service gave out is still held."""
        return self._followers[service].view.value.report or Report()

    def freshness(self) -> dict[str, Freshness.ValueType]:
        states = {name: each.view.value.freshness for name, each in self._followers.items()}
        api = (FRESH if self._pods.connected.value else STALE) if self._pods else NOT_DEPLOYED
        return states | {"api-server": api}

    def knowledge(self) -> Knowledge:
        placements = self.report("orm").placements
        return Knowledge(
            pods={pod.key: pod for pod in self._pods or ()},
            newcomers=self._newcomers(self._pods) if self._pods else frozenset(),
            placements=placements,
            claims=self.report("dra-driver").claims,
            devices=self.report("device-plugin").devices,
            machine=placements.machine if placements.machine.cpus else self._machine,
        )

    def _newcomers(self, pods: NodePods) -> frozenset[str]:
        """Kubelet hears of a pod by its own watch, which can be ahead of ours."""
        if pods.connected.value:
            self._connected_at = time.monotonic()
        listing = self._cgroups.list()
        uids = set(listing.pods if listing else ())
        # A deleted pod's cgroup lingers, and stays explained for as long.
        self._explained &= uids
        self._explained.update(pods.uids())
        now = time.monotonic()
        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in uids - self._explained}
        since = self._connected_at - WATCH_LAG_SECONDS
        return frozenset(uid for uid, seen in self._first_seen.items() if seen > since)
