"""The annotations that Koordinator's scheduler reads from a NodeResourceTopology."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import KubeObject, Node
from bayplan.common.quantity import parse_quantity
from bayplan.informer.objects import QOS_LABEL, PodMeta
from bayplan.informer.topology.node_resources import NodeResources

TOPOLOGY = "node.koordinator.sh/cpu-topology"
BASIC_INFO = "node.koordinator.sh/cpu-basic-info"
ALLOCATIONS = "node.koordinator.sh/pod-cpu-allocs"
RESERVATION = "node.koordinator.sh/reservation"
SYSTEM_QOS = "node.koordinator.sh/system-qos-resource"
SHARED_POOLS = "node.koordinator.sh/cpu-shared-pools"
BE_POOLS = "node.koordinator.sh/be-cpu-shared-pools"
CPU_MANAGER = "kubelet.koordinator.sh/cpu-manager-policy"
NAMES = (
    *(TOPOLOGY, BASIC_INFO, ALLOCATIONS, RESERVATION),
    *(SYSTEM_QOS, SHARED_POOLS, BE_POOLS, CPU_MANAGER),
)
RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"
MAX_ANNOTATION_LENGTH = 16 << 10


class _CpuSet(msgspec.Struct):
    """The three annotations that are read all have this form, or part of it."""

    cpuset: str = ""
    reserved: str = msgspec.field(default="", name="reservedCPUs")
    exclusive: bool = msgspec.field(default=True, name="cpusetExclusive")


class _CpuManager(msgspec.Struct, rename="camel"):
    cpu_manager_policy: str = "none"
    cpu_manager_policy_options: dict[str, str] | None = None
    reserved: str = msgspec.field(default="", name="reservedSystemCPUs")
    kube_reserved: dict[str, str] | None = None
    system_reserved: dict[str, str] | None = None


def annotations(
    resources: NodeResources, node: Node, pods: Sequence[PodMeta], kubelet_config: Json | None
) -> dict[str, str]:
    cpus = sorted(resources.machine.cpus, key=lambda cpu: cpu.id)
    online = frozenset(cpu.id for cpu in cpus)
    reserved, _ = _read(node, RESERVATION, online)
    system, system_is_exclusive = _read(node, SYSTEM_QOS, online)
    shared = set(online - reserved - (system if system_is_exclusive else frozenset()))
    best_effort, allocations = set(shared), []
    for meta in sorted(pods, key=lambda meta: meta.uid):
        pod, qos = meta.pod, meta.pod.metadata.labels.get(QOS_LABEL)
        pinned, _ = _read(pod, RESOURCE_STATUS, online)
        if pinned and not pod.finished:
            shared -= pinned
            best_effort -= pinned if qos == "LSE" else set()
        elif (held := resources.exclusive_cpus.get(pod.key)) and qos not in ("LS", "BE"):
            shared -= held
            best_effort -= held
            identity = {**pod.key._asdict(), "uid": pod.metadata.uid}
            allocations.append(
                {**identity, "cpuset": format_cpulist(held), "managedByKubelet": True}
            )

    def pools(members: set[int]) -> list[Json]:
        by_place = defaultdict(list)
        for cpu in cpus:
            if cpu.id in members:
                by_place[cpu.socket, cpu.numa_node].append(cpu.id)
        return [
            {"socket": socket, "node": numa_node, "cpuset": format_cpulist(ids)}
            for (socket, numa_node), ids in sorted(by_place.items())
        ]

    detail = [{"id": c.id, "core": c.core, "socket": c.socket, "node": c.numa_node} for c in cpus]
    values = {
        TOPOLOGY: {"detail": detail},
        BASIC_INFO: {
            "cpuModel": resources.machine.cpu_model[:256],
            "hyperThreadEnabled": len({cpu.core for cpu in cpus}) < len(cpus),
            "vendorID": resources.machine.cpu_vendor[:256],
        },
        ALLOCATIONS: allocations or None,
        RESERVATION: {"reservedCPUs": format_cpulist(reserved)} if reserved else None,
        SYSTEM_QOS: {"cpuset": format_cpulist(system), "cpusetExclusive": system_is_exclusive}
        if system
        else None,
        SHARED_POOLS: pools(shared),
        BE_POOLS: pools(best_effort),
        CPU_MANAGER: None if kubelet_config is None else _cpu_manager(resources, kubelet_config),
    }
    return {k: msgspec.json.encode(v).decode() for k, v in values.items() if v is not None}


def _read(owner: KubeObject, name: str, online: frozenset[int]) -> tuple[frozenset[int], bool]:
    """An annotation's CPUs, and whether they are exclusive. One that is damaged names none."""
    text = owner.metadata.annotations.get(name, "")
    if 0 < len(text) <= MAX_ANNOTATION_LENGTH:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            found = msgspec.json.decode(text, type=_CpuSet)
            cpus = parse_cpulist(found.reserved if name == RESERVATION else found.cpuset)
            return cpus & online, found.exclusive
    return frozenset(), True


def _cpu_manager(resources: NodeResources, kubelet_config: Json) -> Json | None:
    try:
        config = msgspec.convert(kubelet_config, _CpuManager)
        reserved = parse_cpulist(config.reserved)
        parts = config.kube_reserved or {}, config.system_reserved or {}
        count = math.ceil(sum(parse_quantity(part.get("cpu", 0)) for part in parts))
    except (msgspec.MsgspecError, ValueError):
        return None
    described: Json = {"policy": config.cpu_manager_policy}
    if config.cpu_manager_policy_options:
        described["options"] = config.cpu_manager_policy_options
    if config.cpu_manager_policy == "static":
        by_core = sorted(resources.machine.cpus, key=lambda cpu: (cpu.socket, cpu.core, cpu.id))
        described["reservedCPUs"] = format_cpulist(reserved or (c.id for c in by_core[:count]))
    return described
