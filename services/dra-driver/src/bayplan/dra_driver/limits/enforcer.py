"""Sets the drivers' limits, and ends the containers that stay over their shares."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.quantity import format_bytes
from bayplan.dra_driver import metrics
from bayplan.dra_driver.limits.ending import end_container
from bayplan.dra_driver.limits.gpu_claims import GpuClaims
from bayplan.dra_driver.limits.means import Enforcement, Means, find_means
from bayplan.dra_driver.limits.overruns import Overrun, limit_of, overruns
from bayplan.hardware.host import Host
from bayplan.node.containers.cgroups import Container
from bayplan.node.containers.live import NodeContainers
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import PodIndex
from bayplan.node.usage.gpus import NO_ANSWER, CardUse, GpuMeters, holdings_for
from bayplan.node.usage.meter import MeterError
from bayplan.node.usage.processes import NEEDS_COMPONENT

MEASURE_SECONDS = 0.4
TIMES_OVER = 3
"""A container is ended when this many measurements in a row find it over its share."""
PATIENCE_SECONDS = 10.0
"""How long a driver may take to answer, and how soon a card with no means is tried again."""
log = structlog.get_logger()


@dataclass
class Enforcer:
    """Holds containers to their shares while `run` runs. It measures only cards with one held."""

    claims: GpuClaims
    containers: NodeContainers
    pods: PodIndex
    events: EventRecorder
    enforcement: Latest[Mapping[DeviceKey, Enforcement]]
    """Where it says by which means each card is held to its shares."""
    sysroot: Path
    node_root: Path

    def __post_init__(self) -> None:
        self._cards, self._holdings = self.claims.shared_cards, self.claims.holdings
        self._writable_cgroups = f"{self.node_root}/sys/fs/cgroup"
        self._means: dict[DeviceKey, Means] = {}
        self._limits: dict[DeviceKey, dict[str, int]] = {}
        """What the driver has confirmed, by card and then by container id."""

    async def run(self) -> None:
        tasks: dict[DeviceKey, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            async for cards in self._cards.watch():
                for key in tasks.keys() - cards.keys():
                    tasks.pop(key).cancel()
                    self._means.pop(key, None)
                    self._limits.pop(key, None)
                tasks |= {k: group.create_task(self._guard(k)) for k in cards.keys() - tasks.keys()}
                self._publish()

    async def limit_new(self, container: Container, name: str) -> None:
        """Sets the driver's limits for a container whose program has yet to run."""
        held = [each for each in self._holdings.value if each.pod_uid == container.pod_uid]
        for key in {each.key for each in held} & self._means.keys():
            drawn_on = holdings_for(name, [each for each in held if each.key == key])
            await self._set_limit(key, container, limit_of(drawn_on))

    async def _guard(self, key: DeviceKey) -> None:
        meters = GpuMeters(self.containers, self.pods, self.sysroot)
        times_over: Counter[Container] = Counter()
        metrics.OVERRUNS.labels(key.resource)  # From zero, or a rate would miss the first.
        try:
            while True:
                seen = versions_of(self._holdings)
                held = [each for each in self._holdings.value if each.key == key and each.share]
                means = self._means.get(key)
                if not means or (means.meter_error and not held):
                    means = self._means[key] = await self._find_means(key)
                cards = await meters.measure(held, busy=False, within=PATIENCE_SECONDS)
                if held:
                    times_over = await self._judge(key, cards[key], times_over)
                self._publish()
                if held:
                    await asyncio.sleep(MEASURE_SECONDS)
                else:
                    await any_changed(seen, within=PATIENCE_SECONDS if means.meter_error else None)
        finally:
            meters.close()

    async def _find_means(self, key: DeviceKey) -> Means:
        host, hierarchy = Host(self.sysroot), self._writable_cgroups
        finding = in_own_thread(partial(find_means, host, self._cards.value[key], hierarchy))
        if not (await asyncio.wait([finding], timeout=PATIENCE_SECONDS))[0]:
            self._means[key] = Means(meter_error=NO_ANSWER)
            self._publish()
        return await finding

    async def _judge(
        self, key: DeviceKey, card: CardUse, before: Counter[Container]
    ) -> Counter[Container]:
        """Acts on one measurement. Gives how many in a row have found each container over."""
        if card.has_memory and self._means[key].meter_error:
            self._means[key] = await self._find_means(key)
        elif card.error:
            self._means[key].meter_error = card.error
        confirmed = self._limits.get(key, {})
        there = {use.container.id for use in card.containers}
        self._limits[key] = {id_: confirmed[id_] for id_ in confirmed.keys() & there}
        for use in card.containers:
            if not self.pods.get(use.container.pod_uid):
                continue  # Its shares are in doubt, so it keeps the limit that it has.
            # The runtime names a container before its pod's status does.
            if use.name or use.container.id not in confirmed:
                await self._set_limit(key, use.container, limit_of(use.holdings))
        times_over: Counter[Container] = Counter()
        for overrun in overruns(card.containers):
            container = overrun.use.container
            if before[container] + 1 < TIMES_OVER:
                times_over[container] = before[container] + 1
            else:
                self._end(key, overrun)
        return times_over

    async def _set_limit(self, key: DeviceKey, container: Container, limit: int | None) -> None:
        means, confirmed = self._means[key], self._limits.setdefault(key, {})
        if not (means.set_limit and limit) or confirmed.get(container.id) == limit:
            return
        outer = self._writable_cgroups + container.path
        try:
            # crun puts the processes in a cgroup inside, whose own limit is what they are shown.
            for folder in filter(os.path.isdir, (outer, f"{outer}/container")):
                await in_own_thread(partial(means.set_limit, folder, limit))
        except (MeterError, OSError) as error:
            if os.path.isdir(outer):
                means.limit_error = f"the driver's limit cannot be set: {describe(error)}"
        else:
            means.limit_error, confirmed[container.id] = "", limit

    def _end(self, key: DeviceKey, overrun: Overrun) -> None:
        use = overrun.use
        try:
            if not end_container(self.containers.cgroups.hierarchy + use.container.path):
                return
        except PermissionError:
            self._means[key].meter_error = NEEDS_COMPONENT
            return
        message = overrun_message(overrun)
        metrics.OVERRUNS.labels(key.resource).inc()
        log.warning("a container overran its share", pod_uid=use.container.pod_uid, why=message)
        if pod := self.pods.get(use.container.pod_uid):
            self.events.record(Subject.of(pod), "GPUMemoryExceeded", message, new=True)

    def _publish(self) -> None:
        self.enforcement.set({key: means.enforcement for key, means in self._means.items()})


def overrun_message(overrun: Overrun) -> str:
    use, card = overrun.use, overrun.use.holdings[0]
    others = f" ({_exactly(overrun.used_bytes)} with the others that use its claim)"
    return (
        f"container {use.name or use.container.id[:12]} was ended: it used "
        f"{_exactly(use.memory_bytes)}{others if overrun.others else ''} of the memory of "
        f"{card.device.label}, and its share is {_exactly(overrun.limit_bytes)}"
    )


def _exactly(size: int) -> str:
    """Rounding could make an overrun look like the share itself."""
    return f"{-(-size >> 20)}Mi" if size % (1 << 30) else format_bytes(size)
