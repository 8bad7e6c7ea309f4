"""Finds a pod, and what the API server knows about its troubles."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from bayplan.cli.cluster.live import new_pod
from bayplan.cli.explain.owners import Rollout, Workload, find_rollout
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import KubeObject, Metadata, Pod, PodSpec
from bayplan.common.kube.resources import EVENTS, PODS
from bayplan.dra.api import discover
from bayplan.dra.claims import ResourceClaim
from bayplan.scheduling import NewPod

# Warnings that never keep a pod from starting.
_ADVISORY = (
    "MissingClusterDNS",
    "DNSConfigForming",
    "CheckLimitsForResolvConf",
    "PlacementLimited",
)


@dataclass(frozen=True)
class PodFacts:
    """What the API server knows of one pod."""

    new: NewPod
    made_claim: ResourceClaim | None = None
    """The one that the scheduler made for its extended resources."""
    warnings: Sequence[str] = ()
    """The newest warning event of each kind."""
    rollout: Rollout | None = None
    workload: Workload | None = None
    """What the user named, if not the pod itself."""
    unreadable: Sequence[str] = ()
    """The kinds that would have told more, and that could not be read."""

    @property
    def pod(self) -> Pod:
        return self.new.pod


class _Event(KubeObject, frozen=True):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


async def find_pod(kube: KubeClient, namespace: str | None, name: str) -> Pod:
    """None for `namespace` searches them all."""
    if namespace is None:
        found = (await kube.list_all(PODS, Pod, fields=f"metadata.name={name}")).items
    else:
        found = list(filter(None, [await kube.find(PODS, name, Pod, namespace=namespace)]))
    return _only(found, namespace, name)


async def facts_about(kube: KubeClient, pod: Pod) -> PodFacts:
    """Each kind needs a right of its own, and is done without if that is lacking."""
    facts, (namespace, name) = PodFacts(NewPod(pod)), pod.key
    found = await kube.find(PODS, name, Json, namespace=namespace) or msgspec.to_builtins(pod)
    try:
        facts = PodFacts(await new_pod(kube, api := await discover(kube), found))
        if api and (made := pod.status.extended_resource_claim_status):
            name = made.resource_claim_name
            claim = await kube.find(api.claims, name, ResourceClaim, namespace=namespace)
            facts = replace(facts, made_claim=claim)
    except ApiError:
        facts = replace(facts, unreadable=["ResourceClaims"])
    if pod.status.phase == "Pending":
        with suppress(ApiError):
            facts = replace(facts, warnings=await _warnings(kube, pod))
        with suppress(ApiError):
            facts = replace(facts, rollout=await find_rollout(kube, pod))
    return facts


def pod_in_reports(nodes: Sequence[NodeReports], namespace: str | None, name: str) -> PodFacts:
    """The little that a node knows of a pod, for use without a cluster."""
    found = {
        ref.namespace: Pod(
            metadata=Metadata(namespace=ref.namespace, name=name, uid=ref.uid),
            spec=PodSpec(node_name=node.name),
        )
        for node in nodes
        for ref in (*(each.pod for each in node.orm.pods), *(p.pod for p in node.holdings.pods))
        if ref.name == name and namespace in (None, ref.namespace)
    }
    return PodFacts(NewPod(_only(list(found.values()), namespace, name)))


def _only(found: Sequence[Pod], namespace: str | None, name: str) -> Pod:
    if not found:
        where = f"namespace {namespace}; -A looks in all" if namespace else "any namespace"
        raise CommandError(f"there is no pod {name} in {where}")
    if len(found) > 1:
        namespaces = ", ".join(sorted(pod.metadata.namespace for pod in found))
        raise CommandError(f"there is a pod {name} in each of {namespaces}; choose with -n")
    return found[0]


async def _warnings(kube: KubeClient, pod: Pod) -> list[str]:
    fields = f"involvedObject.uid={pod.metadata.uid},type=Warning"
    events = await kube.list_all(EVENTS, _Event, namespace=pod.metadata.namespace, fields=fields)
    in_order = sorted(events.items, key=lambda event: event.last_timestamp or "")
    newest = {event.reason: event.message for event in in_order}
    newest.pop("FailedScheduling", None)  # The pod's own condition is more recent.
    return [f"{reason}: {text}" for reason, text in newest.items() if reason not in _ADVISORY]
