"""A cluster's nodes as the scheduler, kubelet and the ORM see them now."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.report.v1.placements_pb2 import PlacementsReport, PodPlacement
from bayplan.api.report.v1.types_pb2 import DOOR_DRA, MemoryBlock
from bayplan.cli.access import list_if_allowed
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.direct import cluster_objects
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.objects import (
    AnyObject,
    Container,
    Metadata,
    Pod,
    PodSpec,
    PodStatus,
    Resources,
)
from bayplan.common.kube.resources import NODES, Resource
from bayplan.dra.api import GROUP, ResourceApi
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.selection import Taint
from bayplan.dra.slices import amount_of
from bayplan.dra.snapshot import Snapshot, read_snapshot
from bayplan.hardware.topology import Cpu, Machine, NumaNode
from bayplan.hardware.topology_report import machine_of
from bayplan.node.claims import claims_by_entry
from bayplan.placement import CpuOption, Holdings, MemoryShare, Policy, Scope, Settings
from bayplan.placement.capacity import allocatable_memory
from bayplan.placement.decision import ContainerPlacement, Decision
from bayplan.scheduling import NewPod, Node, NodeRules, Scheduler, pod_requests
from bayplan.scheduling.admission import GivenDevice, Outcome, SimulatedNode
from bayplan.scheduling.filters import CORDON

_UNKNOWN_MACHINE = Machine(
    cpus=(Cpu(id=0, core=0, socket=0, numa_node=0),), numa_nodes=(NumaNode(id=0),)
)
"""For a node with no ORM, where no CPU is given out."""


class LiveCluster:
    """The nodes, ready to have pods tried on them."""

    def __init__(
        self,
        reports: Sequence[NodeReports],
        snapshot: Snapshot,
        specs: Mapping[str, Json],
        without: str = "",
    ) -> None:
        """`specs` are the Nodes'. The pod `without`, as namespace/name, holds nothing."""
        claims = [c for c in snapshot.claims if [*map(str, c.pods)] != [without]]
        self.reports = reports
        self.scheduler = Scheduler(replace(snapshot, claims=claims))
        self.nodes = {
            each.name: _simulated(self.scheduler, each, specs.get(each.name), without)
            for each in reports
        }

    def try_everywhere(
        self, new: NewPod, known: Mapping[str, Outcome] | None = None
    ) -> dict[str, Outcome]:
        """`known` has outcomes that still hold."""
        found = dict(known or {})
        for node in (each for each in self.reports if each.name not in found):
            outcome = self.nodes[node.name].place(new)
            decision = replace(outcome.decision, flags=(*outcome.decision.flags, *node.caveats))
            found[node.name] = replace(outcome, decision=decision)
        found = {name: found[name] for name in self.nodes}
        for name, outcome in found.items():
            if [lack.kind for lack in outcome.verdict.lacks] == ["error"]:
                doubt = f"the scheduler gives up if it tries {name}: {outcome.verdict.reason}"
                return {name: each.doubting(doubt) for name, each in found.items()}
        return found


async def read_cluster(
    kube: KubeClient, reports: Sequence[NodeReports], without: str = ""
) -> LiveCluster:
    """With no reports, it is what the API server alone knows. Raises ApiError."""
    if not reports:
        objects = await cluster_objects(kube, "")
        reports = [objects.describe(NodeReports(name, {})) for name in objects.nodes]
    dra, nodes = await asyncio.gather(read_snapshot(kube), list_if_allowed(kube, NODES, AnyObject))
    return LiveCluster(reports, dra, {n.metadata.name: n.spec for n in nodes or ()}, without)


async def new_pod(kube: KubeClient, dra: ResourceApi | None, found: Json) -> NewPod:
    """A pod of the cluster, as if it had no node yet. Raises ApiError.

    A claim that has not been made yet is read from its template.
    """
    pod, claims = msgspec.convert(found, Pod), dict[str, ResourceClaim | None]()
    names, where = claims_by_entry(pod), pod.metadata.namespace
    for entry in pod.spec.resource_claims:
        claims[entry.name], name = None, entry.resource_claim_template_name
        if dra and entry.name in names:
            name = names[entry.name]
            claims[entry.name] = await kube.find(dra.claims, name, ResourceClaim, namespace=where)
        elif dra and name:
            templates = Resource(GROUP, dra.version, "resourceclaimtemplates")
            if template := await kube.find(templates, name, AnyObject, namespace=where):
                claims[entry.name] = ResourceClaim.of(template.spec.get("spec", {}), name)
    return NewPod(pod, claims, msgspec.convert(found["spec"] | {"nodeName": ""}, NodeRules))


def node_of(node: NodeReports, spec: Json | None, without: str = "") -> Node:
    """The node as the scheduler sees it. `spec` is its Node's."""
    state = node.state
    taints = msgspec.convert((spec or {}).get("taints", ()), list[Taint])
    taints += [Taint(CORDON, effect="NoSchedule")] * bool((spec or {}).get("unschedulable"))
    pods = (("/".join(pod.key), pod) for pod in node.pods or map(_pod_of, state.pods))
    unknown = ["taints"] * (spec is None) + ["pods"] * (not state.has_synced)
    return Node(
        name=node.name,
        labels=state.labels,
        taints=taints,
        ready=node.ready is not False,
        allocatable={name: amount_of(each) for name, each in state.allocatable.items()},
        pods=[(name, pod_requests(p)) for name, p in pods if name != without and not p.finished],
        doubts=[f"its {' and '.join(unknown)} could not be read"] * bool(unknown),
    )


def _simulated(
    scheduler: Scheduler, node: NodeReports, spec: Json | None, without: str
) -> SimulatedNode:
    orm = node.orm
    machine = machine_of(orm.machine) if orm.machine.cpus else _UNKNOWN_MACHINE
    placed = [pod for pod in orm.pods if pod.admitted and pod_name(pod.pod) != without]
    free = {
        GivenDevice(each.resource, each.id, each.numa_node): each.replicas
        - sum(pod_name(holder) != without for holder in each.holders)
        for each in physical_devices(node)
        if each.door != DOOR_DRA and not (each.fault or each.cordoned)
    }
    return SimulatedNode(
        scheduler=scheduler,
        node=node_of(node, spec, without),
        machine=machine,
        settings=_settings(orm, machine),
        mode=orm.mode or "observe",
        plugin_devices=+Counter(free),
        holdings=Holdings.of(map(_decision, placed)),
    )


def _pod_of(message: api.Pod) -> Pod:
    """As much as counting its requests takes. Containers that last count as sidecars do."""
    containers = tuple(
        Container(c.name, Resources(dict(c.requests)), "Always" * (c.sidecar or not c.init))
        for c in message.containers
    )
    whole, overhead = Resources(dict(message.requests)), dict(message.overhead)
    return Pod(
        metadata=Metadata(name=message.name, namespace=message.namespace),
        spec=PodSpec(init_containers=containers, resources=whole, overhead={**overhead}),
        status=PodStatus(phase=message.phase),
    )


def _decision(pod: PodPlacement) -> Decision:
    containers = tuple(
        ContainerPlacement(
            name=c.name,
            init=c.init,
            cpus=tuple(c.cpus),
            memory_nodes=tuple(c.memory_nodes),
            memory=_shares(c.memory),
        )
        for c in pod.containers
    )
    return Decision(admitted=True, reason="", topology_policy="", containers=containers)


def _settings(orm: PlacementsReport, machine: Machine) -> Settings:
    """A report gives the memory that is allocatable, and the rest is what is reserved."""
    settings = Settings(
        topology_policy=Policy(orm.topology_policy or Policy.NONE),
        topology_scope=Scope(orm.topology_scope or Scope.CONTAINER),
        prefer_closest_numa_nodes=orm.prefer_closest_numa_nodes,
        allow_pod_policy=not orm.ignores_pod_policy,
        reserved_cpus=frozenset(orm.reserved_cpus),
        cpu_options=frozenset(map(CpuOption, orm.cpu_options)),
    )
    usable = {(s.type, s.numa_node): s.bytes for s in _shares(orm.allocatable_memory)}
    reserved = (
        replace(share, bytes=share.bytes - usable.get((share.type, share.numa_node), 0))
        for share in allocatable_memory(machine, settings)
    )
    return replace(settings, reserved_memory=tuple(s for s in reserved if s.bytes > 0 and usable))


def _shares(blocks: Sequence[MemoryBlock]) -> tuple[MemoryShare, ...]:
    """The ORM reports one block for each NUMA node."""
    return tuple(MemoryShare(b.type, b.numa_nodes[0], b.bytes) for b in blocks if b.numa_nodes)
