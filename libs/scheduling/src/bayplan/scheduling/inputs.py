"""A pod and a node, as far as the scheduler looks at them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from bayplan.common.kube.objects import Fields, Pod
from bayplan.dra.claims import Request, ResourceClaim
from bayplan.dra.selection import NodeSelector, Taint, Toleration
from bayplan.dra.slices import Amount, amount_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class _NodeAffinity(Fields, frozen=True):
    required: NodeSelector | None = msgspec.field(default=None, name=REQUIRED)


class _Affinity(Fields, frozen=True):
    node_affinity: _NodeAffinity = msgspec.field(default_factory=_NodeAffinity)
    pod_affinity: dict[str, Any] | None = None
    pod_anti_affinity: dict[str, Any] | None = None


class _Ports(Fields, frozen=True):
    ports: tuple[dict[str, Any], ...] = ()


class NodeRules(Fields, frozen=True):
    """The fields of a pod's spec that say where it may run."""

    node_name: str = ""
    node_selector: dict[str, str] = msgspec.field(default_factory=dict)
    affinity: _Affinity = msgspec.field(default_factory=_Affinity)
    tolerations: tuple[Toleration, ...] = ()
    scheduler_name: str = ""
    scheduling_gates: tuple[dict[str, Any], ...] = ()
    topology_spread_constraints: tuple[dict[str, Any], ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()
    host_network: bool = False
    containers: tuple[_Ports, ...] = ()


@dataclass(frozen=True)
class NewPod:
    """A pod that has no node yet."""

    pod: Pod
    claims: Mapping[str, ResourceClaim | None] = field(default_factory=dict)
    """By entry of `spec.resourceClaims`. None where the claim, or its template, does not exist."""
    rules: NodeRules = field(default_factory=NodeRules)

    @cached_property
    def requests(self) -> dict[str, Amount]:
        return pod_requests(self.pod)

    @property
    def claimed(self) -> list[Request]:
        """Every choice of every request of its claims."""
        return [each for claim in self.claims.values() if claim for each in claim.choices]


@dataclass(frozen=True)
class Node:
    """A node, with what its unfinished pods ask of it."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Taint] = ()
    ready: bool = True
    allocatable: Mapping[str, Amount] = field(default_factory=dict)
    """Without "pods" it is taken to be partial, and a resource that it omits is not checked."""
    pods: list[tuple[str, Mapping[str, Amount]]] = field(default_factory=list)
    """Each pod's namespace/name, with its `pod_requests`."""
    doubts: Sequence[str] = ()
    """What is not known of it."""


def pod_requests(pod: Pod) -> dict[str, Amount]:
    """The most that its containers use at once, or its pod-level request; plus its overhead."""
    peak: dict[str, Amount] = {"pods": 1}
    lasting: dict[str, Amount] = {}
    for container in pod.all_containers:
        for name, quantity in container.resources.requested.items():
            now = lasting.get(name, 0) + amount_of(quantity)
            peak[name] = max(peak.get(name, 0), now)
            if not pod.ends_early(container):
                lasting[name] = now
    if whole := pod.spec.resources:
        # The API server takes a pod-level limit as the request only if no container has one.
        peak = {name: amount_of(each) for name, each in whole.limits.items()} | peak
        peak |= {name: amount_of(each) for name, each in whole.requests.items()}
    for name, quantity in pod.spec.overhead.items():
        peak[name] = peak.get(name, 0) + amount_of(quantity)
    return {name: amount for name, amount in peak.items() if amount}
