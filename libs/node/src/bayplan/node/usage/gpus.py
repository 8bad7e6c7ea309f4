"""Measures the GPUs that pods hold, and says which container uses how much."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.kube.objects import Pod
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources.sysfs import PCI_DEVICES
from bayplan.node.containers.cgroups import Container
from bayplan.node.containers.live import NodeContainers
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import PodIndex
from bayplan.node.usage.drm_meter import DrmMeter
from bayplan.node.usage.meter import Meter, MeterError
from bayplan.node.usage.nvml_meter import NvmlMeter
from bayplan.node.usage.processes import (
    NEEDS_COMPONENT,
    container_name,
    processes_in,
    sees_other_pods,
)

NO_ANSWER = "the card's driver does not answer"
DRM_DRIVERS = ("amdgpu", "i915", "xe")


class Share(NamedTuple):
    """An amount of a card's memory that one claim has."""

    id: str
    """The same for all the containers that use the claim."""
    bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuHolding:
    """One pod's hold on a card, or on one share of it."""

    key: DeviceKey
    device: Device
    pod_uid: str
    containers: frozenset[str] = frozenset()
    """Those that are given it, by name. Empty stands for all."""
    share: Share | None = None
    divided_bytes: int = 0
    """The memory that the card's shares draw on, where it has shares."""
    resource: str = ""
    """What the pod asked for, if that is not the card's own resource."""


@dataclass(frozen=True, kw_only=True)
class ContainerUse:
    """What one container of a holder has of a card at this moment."""

    container: Container
    name: str
    """Empty for the pod's sandbox, and where nothing tells yet."""
    holdings: tuple[GpuHolding, ...]
    """Those that it may draw on; see `holdings_for`."""
    memory_bytes: int = 0
    busy: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CardUse:
    """One measurement of a card."""

    containers: list[ContainerUse] = field(default_factory=list)
    has_memory: bool = False
    has_busy: bool = False
    error: str = ""
    """Why a figure that the card should have is missing."""


def driver_of(host: Host, device: Device) -> str:
    """The kernel driver of a GPU that can be measured; empty for any other device."""
    if str(device.attributes.get("uuid")).startswith(("GPU-", "MIG-")):
        return "nvidia"
    address = device.attributes.get("pciBusID")
    driver = host.link_name(f"{PCI_DEVICES}/{address}/driver") if address else ""
    return driver if driver in ("nvidia", *DRM_DRIVERS) else ""


def open_meter(host: Host, device: Device) -> Meter:
    """Blocks. Raises MeterError."""
    if not (driver := driver_of(host, device)):
        raise MeterError(f"only cards of the drivers nvidia, {', '.join(DRM_DRIVERS)} are measured")
    if not sees_other_pods():
        raise MeterError(NEEDS_COMPONENT)
    if driver == "nvidia":
        return NvmlMeter(device)
    return DrmMeter(str(device.attributes["pciBusID"]))


def holdings_for(name: str, of_pod: Collection[GpuHolding]) -> tuple[GpuHolding, ...]:
    """The holdings on one card that a container's use counts against.

    A container that was given none, or is not known by name yet, counts against all of its pod's.
    So neither a late status nor a sibling that reaches the card gains a pod any memory.
    """
    return tuple(each for each in of_pod if name in each.containers) or tuple(of_pod)


class GpuMeters:
    """Keeps a meter open for each card that is held. A card that hangs delays no other."""

    def __init__(self, containers: NodeContainers, pods: PodIndex, sysroot: Path) -> None:
        self._containers = containers
        self._pods = pods
        self._sysroot = sysroot
        self._meters: dict[DeviceKey, Meter] = {}
        self._readings: dict[DeviceKey, asyncio.Future[CardUse]] = {}

    async def measure(
        self, holdings: Iterable[GpuHolding], *, busy: bool, within: float
    ) -> dict[DeviceKey, CardUse]:
        """A card that does not answer `within` so many seconds is not asked again until it has."""
        by_card: dict[DeviceKey, list[GpuHolding]] = defaultdict(list)
        for holding in holdings:
            by_card[holding.key].append(holding)
        for key in [key for key, reading in self._readings.items() if reading.done()]:
            del self._readings[key]
        for key in self._meters.keys() - by_card.keys() - self._readings.keys():
            self._let_go(key)
        asked = {
            key: in_own_thread(partial(self._read, held[0], self._containers_of(held), busy))
            for key, held in by_card.items()
            if key not in self._readings
        }
        self._readings |= asked
        if asked:
            await asyncio.wait(asked.values(), timeout=within)
        answers = {key: reading.result() for key, reading in asked.items() if reading.done()}
        return {key: answers.get(key, CardUse(error=NO_ANSWER)) for key in by_card}

    def close(self) -> None:
        """Lets each card go, as soon as its driver has answered."""
        for key in self._meters.keys() - self._readings.keys():
            self._let_go(key)
        for key, reading in self._readings.items():
            reading.add_done_callback(partial(self._let_go, key))

    def _let_go(self, key: DeviceKey, _: object = None) -> None:
        if meter := self._meters.pop(key, None):
            in_own_thread(meter.close)

    @property
    def at_rest(self) -> bool:
        """Whether every card has been let go, as it must be before it can be reset."""
        return not (self._meters or self._readings)

    def _containers_of(self, held: Collection[GpuHolding]) -> list[ContainerUse]:
        if not (listing := self._containers.listing.value):
            return []
        found = []
        for uid in {each.pod_uid for each in held} & listing.pods.keys():
            names = (self._pods.get(uid) or Pod()).status.container_names
            of_pod = [each for each in held if each.pod_uid == uid]
            for container in listing.pods[uid].containers.values():
                name = names.get(container.id, "")
                drawn_on = holdings_for(name, of_pod)
                found.append(ContainerUse(container=container, name=name, holdings=drawn_on))
        return found

    def _read(self, card: GpuHolding, containers: list[ContainerUse], with_busy: bool) -> CardUse:
        memory: Mapping[Container, int] | None = None
        busy: Mapping[Container, float] | None = None
        error, hierarchy = "", self._containers.cgroups.hierarchy
        try:
            if self._containers.listing.value is None:
                raise MeterError(f"kubelet's cgroups are not in {hierarchy}")
            if card.key not in self._meters:
                self._meters[card.key] = open_meter(Host(self._sysroot), card.device)
            meter = self._meters[card.key]
            processes = {
                pid: each.container
                for each in containers
                for pid in processes_in(hierarchy + each.container.path)
            }
            memory = meter.memory(processes)
            busy = meter.busy(processes) if with_busy else None
        except (MeterError, OSError) as failure:
            error = NEEDS_COMPONENT if isinstance(failure, PermissionError) else describe(failure)
            if memory is None and (broken := self._meters.pop(card.key, None)):
                broken.close()
        return CardUse(
            containers=[_measured(use, memory or {}, busy or {}, hierarchy) for use in containers],
            has_memory=memory is not None,
            has_busy=busy is not None,
            error=error,
        )


def _measured(
    use: ContainerUse, memory: Mapping[Container, int], busy: Mapping[Container, float], root: str
) -> ContainerUse:
    size = memory.get(use.container, 0)
    # A pod's status waits for its postStart hooks, so a container can work before it shows.
    if size and not use.name:
        name = container_name(root + use.container.path, use.container.pod_uid)
        use = replace(use, name=name, holdings=holdings_for(name, use.holdings))
    return replace(use, memory_bytes=size, busy=busy.get(use.container, 0.0))
