"""The machines that aligned pods must fit: a cluster's nodes, a capture, or none that are known."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import convert, structs

from bayplan.cli.cluster.empty import empty_machine
from bayplan.cli.machine.survey import ScannedMachine
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.credentials import Credentials
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import NODES
from bayplan.dra.selection import Taint, Toleration
from bayplan.dra.slices import Pool, amount_of
from bayplan.dra.snapshot import Snapshot, read_snapshot
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.sources.count import Count
from bayplan.hardware.sources.paths import Paths
from bayplan.hardware.sources.usb import Usb
from bayplan.placement import Settings
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.scheduling import NewPod, Node, NodeRules, Scheduler, Verdict
from bayplan.scheduling.filters import objections, unchecked
from bayplan.scheduling.selectors import Selectors

_PASSING_TAINTS = ("node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler")
_ADVICE = "pass --config with the inventory and --sysroot with a capture instead"


class DraResource(NamedTuple):
    """One of bayplan's resources that is offered through DRA."""

    class_name: str
    on_numa_nodes: bool
    """A device that is on none cannot match, so it is claimed without the constraint."""


@dataclass(frozen=True)
class TrialNode:
    """A node with only the file's pods on it, and the part of the cluster's DRA that it reaches."""

    node: Node
    snapshot: Snapshot
    is_capture: bool = False
    """It stands for the nodes that a pod's selectors mean, whichever those are."""
    pods: Sequence[tuple[NewPod, Verdict]] = ()
    selectors: Selectors = field(default_factory=Selectors)

    @cached_property
    def numa_nodes(self) -> int:
        """How many offer their CPUs to claims."""
        return sum(device.id.driver == CLAIMS_DRIVER for device in self.snapshot.devices)

    def refusal(self, new: NewPod) -> str:
        """Why it does not take the pod; empty if it does."""
        return self.filled(new, 1)[1]

    def filled(self, new: NewPod, most: int) -> tuple["TrialNode", str]:
        """The node with as many such pods as it takes, up to `most`, and why no more."""
        # An admission plugin lets a pod onto the nodes that are tainted with what it asks for.
        implied = (Toleration(key=name, operator="Exists") for name in new.requests if "/" in name)
        rules = structs.replace(new.rules, tolerations=(*new.rules.tolerations, *implied))
        new = replace(new, rules=NodeRules() if self.is_capture else rules)
        if barred := next(objections(new.rules, self.node), ""):
            return self, barred
        scheduler, node = Scheduler(self.snapshot, self.selectors), replace(self.node, pods=[])
        for pod, verdict in (pods := [*self.pods]):
            scheduler.bind(pod, node, verdict)
        # Volumes, ports and the like are the same for the pod with claims and without.
        beside_the_point = set(unchecked(new.rules))
        for _ in range(most):
            verdict = scheduler.fit(new, node)
            if verdict.lacks or set(verdict.doubts) - beside_the_point:
                return replace(self, pods=pods), verdict.reason
            scheduler.bind(new, node, verdict)
            pods.append((new, verdict))
        return replace(self, pods=pods), ""


def with_pods(nodes: Sequence[TrialNode], new: NewPod, replicas: int | None) -> list[TrialNode]:
    """The nodes with those of the pods that fit. With `replicas` None, one is for each node."""
    found, left = [], replicas or 0
    for node in nodes:
        most = 1 if replicas is None else left
        found.append(node.filled(new, most)[0] if most else node)
        left -= len(found[-1].pods) - len(node.pods)
    return found


@dataclass(frozen=True)
class Fleet:
    """What `align` knows of where the pods will run."""

    resources: Mapping[str, DraResource] = field(default_factory=dict)
    nodes: Sequence[TrialNode] | None = None
    """None where no machine is known."""
    offers_cpus: bool = True


def from_inventory(inventory: Inventory) -> Fleet:
    """Without a machine to look at, PCI devices and GPUs are taken to be on NUMA nodes."""
    by_plugin = {each.name for each in inventory.resources if each.expose != "dra"}
    resources = {
        name.name: DraResource(name.class_name, _is_placed(each))
        for each in inventory.resources
        for name in each.names
        if each.name not in by_plugin
    }
    modes = [inventory.placement.mode, *(each.changes.get("mode") for each in inventory.overrides)]
    return Fleet(resources, offers_cpus="claims" in modes)


def _is_placed(resource: Resource) -> bool:
    """The members of a group may be on different NUMA nodes, and then it is on none."""
    return not (resource.together or isinstance(resource.source, Count | Paths | Usb))


def from_capture(found: ScannedMachine) -> Fleet:
    simulated = empty_machine(found, Settings.from_config(found.inventory.placement))
    machine = found.machine
    whole = {
        "cpu": len(machine.cpu_ids),
        "memory": sum(node.memory_bytes or 0 for node in machine.numa_nodes) or 1 << 62,
    }
    node = replace(simulated.node, allocatable={**whole, **simulated.node.allocatable})
    snapshot = simulated.scheduler.snapshot
    fleet = _fleet(snapshot, [TrialNode(node, snapshot, is_capture=True)])
    return replace(fleet, offers_cpus=found.inventory.placement.mode == "claims")


async def from_cluster(credentials: Credentials) -> Fleet:
    async with KubeClient(credentials) as kube:
        try:
            snapshot = (await read_snapshot(kube)).emptied()
            listed = (await kube.list_all(NODES, AnyObject)).items
        except ApiError as error:
            raise CommandError(f"cannot ask the cluster: {error}; {_ADVICE}") from None
    if hidden := sorted({"deviceclasses", "resourceslices"} & {*snapshot.unreadable}):
        raise CommandError(f"you may not list {' and '.join(hidden)}; {_ADVICE}")
    pools: dict[str, list[Pool]] = defaultdict(list)
    for pool in snapshot.pools:
        for name in {device.node_name for device in pool.devices}:
            pools[name].append(pool)
    nodes = []
    for each in listed:
        name, allocatable = each.metadata.name, each.status.get("allocatable", {})
        # A node that is down or cordoned today will have to take the pods tomorrow.
        taints = convert(each.spec.get("taints", ()), list[Taint])
        node = Node(
            name,
            each.metadata.labels,
            [taint for taint in taints if not taint.key.startswith(_PASSING_TAINTS)],
            allocatable={resource: amount_of(amount) for resource, amount in allocatable.items()},
        )
        own = replace(snapshot, pools=[*pools[name], *pools[""]], unreadable=())
        nodes.append(TrialNode(node, own))
    return _fleet(snapshot, nodes)


def _fleet(snapshot: Snapshot, nodes: Sequence[TrialNode]) -> Fleet:
    """A class with no device is a leftover: its resource may be the device plugin's by now."""
    placed: dict[str, bool] = {}
    for device in (each for each in snapshot.devices if each.resource):
        placed[device.resource] = placed.get(device.resource, True) and device.numa_node is not None
    resources = {
        each.resource: DraResource(each.name, placed[each.resource])
        for each in snapshot.classes.values()
        if each.resource in placed
    }
    return Fleet(resources, nodes, offers_cpus=any(node.numa_nodes for node in nodes))
