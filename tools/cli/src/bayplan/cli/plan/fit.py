"""Tries pods on live nodes, with what those hold now. Only `fits_of` does I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.plan.cluster import ClusterFacts, read_cluster_facts
from bayplan.cli.plan.dry_run import PlannedPod
from bayplan.cli.plan.live_node import LiveNode
from bayplan.cli.workloads.manifests import Manifest, read_manifest
from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.values import from_json
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.objects import Key
from bayplan.common.kube.resources import PODS
from bayplan.placement import (
    Decision,
)


@dataclass(frozen=True)
class Fit:
    ok: bool
    lacking: str = ""
    notes: Sequence[str] = ()
    """The limits of a yes, such as a placement that would be misaligned."""

    @classmethod
    def of(cls, planned: PlannedPod) -> "Fit":
        decision = planned.decision
        return cls(True, "", decision.flags) if decision.admitted else cls(False, decision.reason)


@dataclass(frozen=True)
class ClusterPod:
    planned: PlannedPod
    node: str
    """Where the plan puts it; empty if it fits nowhere."""
    fits: Mapping[str, Fit]
    """By node, with the earlier pods of the plan in place."""


def plan_on_cluster(
    manifests: Sequence[Manifest], reports: Sequence[NodeReports], facts: ClusterFacts
) -> Iterator[ClusterPod]:
    """In order, each pod on the fitting node that has had the fewest so far."""
    nodes = {each.name: LiveNode(each, facts) for each in reports}
    placed: Counter[str] = Counter()
    tried: dict[str, PlannedPod] = {}
    for index, manifest in enumerate(manifests):
        # The next replica fares as the last did, except on the node that the last one took.
        if not index or manifests[index - 1].pod is not manifest.pod:
            tried = {}
        tried = {name: tried.get(name) or node.place(manifest) for name, node in nodes.items()}
        fits = {name: Fit.of(planned) for name, planned in tried.items()}
        if fitting := [name for name, fit in fits.items() if fit.ok]:
            name = min(fitting, key=lambda each: placed[each])
            placed[name] += 1
            del tried[name]
            yield ClusterPod(nodes[name].place(manifest, keep=True), name, fits)
        else:
            refusal = Decision(admitted=False, reason="it fits on no node", topology_policy="")
            yield ClusterPod(PlannedPod(manifest, refusal), "", fits)


def fit_on(
    node: NodeReports, facts: ClusterFacts, manifest: Manifest, without: Key | None = None
) -> Fit:
    """Whether one more such pod would fit this node, if the pod `without` held nothing."""
    return Fit.of(LiveNode(node, facts, without).place(manifest))


async def fits_of(kube: KubeClient, pod: Key, reports: Sequence[NodeReports]) -> dict[str, Fit]:
    """For `explain`: whether a new pod like this one would fit each node, if this one were gone."""
    found = await kube.get(PODS, pod.name, Json, namespace=pod.namespace)
    facts = await read_cluster_facts(kube, [pod.namespace])
    found["spec"].pop("nodeName", None)
    value = from_json(found | {"kind": "Pod"}, f"pod {pod.name}")
    known = {each.identity: each.value for each in facts.objects}
    manifest = read_manifest(Object(value, ()), value, known)
    return {each.name: fit_on(each, facts, manifest, pod) for each in reports}
