"""NRI's messages, in the ORM's words and back."""

import re

from bayplan.common.cpulist import format_cpulist
from bayplan.common.kube.objects import (
    MIRROR_ANNOTATION,
    Metadata,
    Pod,
    PodStatus,
    Quantity,
    Resources,
)
from bayplan.orm.state.records import Confinement
from bayplan.orm.state.workloads import Instance, Sandbox
from bayplan.placement.kubernetes import EXCLUSIVE_CPUS_ANNOTATION, TOPOLOGY_POLICY_ANNOTATION
from bayplan.wire import nri_pb2 as nri

OWNER_ANNOTATION = "bayplan.dev/cpuset-owner"
"""On a container whose cpuset the ORM chose; after a restart it tells ours from another's."""
_QUOTA_ANNOTATION = "bayplan.dev/cpu-quota-millis"
"""The quota that the ORM lifted, on a container too large for its shares to tell its size."""
GUARD_PATH = "/.bayplan-cpu-claim"
"""Where a container with a CPU claim has the mount that `claims.guard` describes."""
_SOURCE_ANNOTATION = "kubernetes.io/config.source"
READ_ANNOTATIONS = (
    OWNER_ANNOTATION,
    _QUOTA_ANNOTATION,
    _SOURCE_ANNOTATION,
    EXCLUSIVE_CPUS_ANNOTATION,
    TOPOLOGY_POLICY_ANNOTATION,
)
_MAX_SHARES = 262_144


def sandbox_of(message: nri.PodSandbox) -> Sandbox:
    parent = message.linux.cgroup_parent
    tier = re.search("(burstable|besteffort)[-/]pod", parent)
    qos_class = {"burstable": "Burstable", "besteffort": "BestEffort"}[tier[1]] if tier else ""
    # The rest can be large, and can hold secrets.
    annotations = {k: v for k, v in message.annotations.items() if k.startswith("bayplan.dev/")}
    # Kubelet overwrites this one, so here, unlike in the API server, it can be believed.
    if message.annotations.get(_SOURCE_ANNOTATION, "api") != "api":
        annotations[MIRROR_ANNOTATION] = message.uid
    metadata = Metadata(
        name=message.name,
        namespace=message.namespace,
        uid=message.uid,
        labels=dict(message.labels),
        annotations=annotations,
    )
    pod = Pod(metadata=metadata, status=PodStatus(qos_class=qos_class or "Guaranteed"))
    return Sandbox(id=message.id, pod=pod, cgroup=parent)


def instance_of(
    message: nri.Container, pod_uid: str, *, resources: nri.LinuxResources | None = None
) -> Instance:
    """`resources` are those of a resize that is about to happen."""
    stored = message.linux.resources
    has_cpuset = bool(stored.cpu.cpus or stored.cpu.mems)
    return Instance(
        id=message.id,
        pod_uid=pod_uid,
        name=message.name,
        running=message.state != nri.CONTAINER_STOPPED,
        resources=_resources_of(
            resources or stored, message.annotations.get(_QUOTA_ANNOTATION, "")
        ),
        has_cpuset=has_cpuset,
        foreign=has_cpuset and OWNER_ANNOTATION not in message.annotations,
        guarded=any(mount.destination == GUARD_PATH for mount in message.mounts),
    )


def lifted_guard() -> nri.Mount:
    """Replaces the guard's mount. Runtimes with NRI before 0.7 cannot remove one."""
    return nri.Mount(
        destination=GUARD_PATH, type="bind", source="/dev/null", options=["bind", "ro"]
    )


def annotations_for(message: nri.Container, owner: str) -> dict[str, str]:
    """For a container that is created with a cpuset from the ORM."""
    cpu = message.linux.resources.cpu
    if cpu.shares.value >= _MAX_SHARES and (millis := _quota_millis(cpu)):
        return {OWNER_ANNOTATION: owner, _QUOTA_ANNOTATION: str(millis)}
    return {OWNER_ANNOTATION: owner}


def _quota_millis(cpu: nri.LinuxCPU) -> int:
    return max(cpu.quota.value, 0) * 1000 // cpu.period.value if cpu.period.value else 0


def _resources_of(linux: nri.LinuxResources, lifted: str) -> Resources:
    """The requests behind these cgroup settings. CPU is read from shares, as quotas get lifted."""
    cpu = linux.cpu
    millis = -(-cpu.shares.value * 1000 // 1024)
    if cpu.shares.value >= _MAX_SHARES:
        # Kubelet caps them at 256 CPUs' worth. With no quota either, the pod's spec decides.
        millis = _quota_millis(cpu) or (int(lifted) if lifted.isdecimal() else 0)
    amounts: dict[str, Quantity] = {
        f"hugepages-{each.page_size.removesuffix('B')}i": each.limit
        for each in linux.hugepage_limits
        if each.limit
    }
    if millis:
        amounts["cpu"] = f"{millis}m" if millis % 1000 else str(millis // 1000)
    if linux.memory.limit.value > 0:
        amounts["memory"] = linux.memory.limit.value
    return Resources(requests=amounts, limits=amounts)


def resources_for(confinement: Confinement) -> nri.LinuxResources:
    cpu = nri.LinuxCPU(cpus=format_cpulist(confinement.cpus), mems=format_cpulist(confinement.mems))
    if confinement.exclusive:
        cpu.quota.value = -1
    return nri.LinuxResources(cpu=cpu)
