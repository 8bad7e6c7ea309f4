"""Decides which CPUs and NUMA nodes a pod's containers get, and says why. No I/O.

Terms:

- A *node*, in this package, is always a NUMA node.
- *Supply* is the CPUs and memory that a machine can give; *holdings* are what pods have of it.
- A *hint*, as in kubelet's topology manager, is a set of nodes that could serve one resource.
- A *grant* is the CPUs and memory on one node that the scheduler has allocated to a claim.
- The *shared pool* is where containers without exclusive CPUs run.

`plan_pod(machine, holdings, request, settings)` takes the containers in the order that they start:

1. One that already runs keeps its place if it can (`attempt`).
2. One with grants gets exactly those amounts on those nodes (`grants`).
3. For any other, CPUs, memory, devices and plugins give hints, and the topology policy merges them
   into one set of nodes (`choice`, `merge`, `search`). Its CPUs and memory are taken from there
   (`taking`, `cpus`), unless that would promise huge pages twice (`pages`).
4. If a container does not fit, the whole pod is refused, and `advice` tries what would help.

It returns a `Decision` and changes nothing. To commit to one, keep it: `Holdings.of(decisions)` is
what the next pod has to fit around.
"""

from bayplan.placement.capacity import (
    allocatable_cpus,
    allocatable_memory,
    reserved_cpus,
    shared_cpus,
)
from bayplan.placement.decision import (
    Alternative,
    ContainerPlacement,
    Decision,
    Holdings,
    MemoryShare,
)
from bayplan.placement.grants import claimable, cpu_step
from bayplan.placement.kubernetes import pod_request
from bayplan.placement.planner import plan_pod, would_fit
from bayplan.placement.request import ContainerRequest, DeviceLocality, Hint, NumaGrant, PodRequest
from bayplan.placement.settings import CpuOption, Policy, Scope, Settings

__all__ = [
    "Alternative",
    "ContainerPlacement",
    "ContainerRequest",
    "CpuOption",
    "Decision",
    "DeviceLocality",
    "Hint",
    "Holdings",
    "MemoryShare",
    "NumaGrant",
    "PodRequest",
    "Policy",
    "Scope",
    "Settings",
    "allocatable_cpus",
    "allocatable_memory",
    "claimable",
    "cpu_step",
    "plan_pod",
    "pod_request",
    "reserved_cpus",
    "shared_cpus",
    "would_fit",
]
