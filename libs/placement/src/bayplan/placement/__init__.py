"""Where a pod's containers go: hints, policies, CPUs and memory. No I/O.

`plan_pod(machine, holdings, request, settings)` returns a `Decision` and changes nothing. To commit
to one, keep it: `Holdings.of(decisions)` is what the next pod has to fit around.
"""

from bayplan.placement.decision import (
    Alternative,
    ContainerPlacement,
    Decision,
    Holdings,
    MemoryShare,
)
from bayplan.placement.kubernetes import (
    EXCLUSIVE_CPUS_ANNOTATION,
    TOPOLOGY_POLICY_ANNOTATION,
    pod_request,
)
from bayplan.placement.planner import plan_pod
from bayplan.placement.request import ContainerRequest, DeviceLocality, Hint, PodRequest
from bayplan.placement.settings import CpuOption, Policy, Scope, Settings
from bayplan.placement.stock import (
    allocatable_cpus,
    allocatable_memory,
    reserved_cpus,
    shared_cpus,
)

__all__ = [
    "EXCLUSIVE_CPUS_ANNOTATION",
    "TOPOLOGY_POLICY_ANNOTATION",
    "Alternative",
    "ContainerPlacement",
    "ContainerRequest",
    "CpuOption",
    "Decision",
    "DeviceLocality",
    "Hint",
    "Holdings",
    "MemoryShare",
    "PodRequest",
    "Policy",
    "Scope",
    "Settings",
    "allocatable_cpus",
    "allocatable_memory",
    "plan_pod",
    "pod_request",
    "reserved_cpus",
    "shared_cpus",
]
