"""Finds a pod, and what the API server knows about its troubles."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import msgspec

from bayplan.cli.cluster.live import new_pod
from bayplan.cli.explain.owners import Owner, Rollout, find_rollout, warnings_about
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import Metadata, Pod, PodSpec
from bayplan.common.kube.resources import PODS
from bayplan.dra.api import discover
from bayplan.dra.claims import ResourceClaim
from bayplan.node.claims import claims_by_entry
from bayplan.scheduling import NewPod

# Warnings that never keep a pod from starting.
_ADVISORY = (
    "MissingClusterDNS",
    "DNSConfigForming",
    "CheckLimitsForResolvConf",
    "PlacementLimited",
)
_LONG_RUN = timedelta(minutes=10)
"""After a run of this length, kubelet forgets a container's crashes."""
_MARGIN = timedelta(seconds=30)
_KILLED = 137


@dataclass(frozen=True)
class Crash:
    """A container whose last run ended badly."""

    container: str
    how: str
    restarts: int
    last_words: str
    """Its last line that names a device node, or else its last line."""
    overrun: str = ""
    """The Event's message, if it was ended for using more than its share of a GPU."""


@dataclass(frozen=True)
class PodFacts:
    """What the API server knows of one pod."""

    new: NewPod
    made_claim: ResourceClaim | None = None
    """The one that the scheduler made for its extended resources."""
    warnings: Sequence[str] = ()
    """The newest warning event of each kind."""
    crashes: Sequence[Crash] = ()
    overdue: bool = False
    """It was deleted, and its grace period is over."""
    finalizers: Sequence[str] = ()
    rollout: Rollout | None = None
    workload: Owner | None = None
    """What the user named, if not the pod itself."""
    unreadable: Sequence[str] = ()
    """The kinds that would have told more, and that could not be read."""

    @property
    def pod(self) -> Pod:
        return self.new.pod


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
    if deadline := pod.metadata.deletion_timestamp:
        overdue = datetime.fromisoformat(deadline) < datetime.now(UTC)
        return replace(facts, overdue=overdue, finalizers=found["metadata"].get("finalizers", ()))
    status, now = found.get("status", {}), datetime.now(UTC)
    crashes = [
        await _crash(kube, pod, each, ended)
        for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        if (ended := bad_end(each, now)) is not None
    ]
    facts = replace(facts, crashes=crashes)
    if pod.status.phase == "Pending":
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
    newest = {each.reason: each.message for each in await warnings_about(kube, pod)}
    newest.pop("FailedScheduling", None)  # The pod's own condition is more recent.
    if len(claims_by_entry(pod)) == len(pod.spec.resource_claims):
        newest.pop("FailedResourceClaimCreation", None)  # A later try has made the claim.
    return [f"{reason}: {text}" for reason, text in newest.items() if reason not in _ADVISORY]


def bad_end(container: Json, now: datetime) -> Json | None:
    """From a container's status: how it ended, if it has failed and not yet recovered."""
    state = container.get("state", {})
    last: Json = container.get("lastState", {}).get("terminated", {})
    if state.get("waiting", {}).get("reason") == "CrashLoopBackOff":
        return last
    if ended := state.get("terminated"):
        return dict(ended) if ended.get("exitCode") else None
    # Between two crashes it runs. A reboot ends a container for a reason that is "Unknown".
    times = last.get("startedAt"), last.get("finishedAt"), state.get("running", {}).get("startedAt")
    if not (all(times) and last.get("exitCode")) or last.get("reason") == "Unknown":
        return None
    began, failed, restarted = (datetime.fromisoformat(str(each)) for each in times)
    lasted = failed - began
    return last if lasted < _LONG_RUN and now - restarted < lasted + _MARGIN else None


async def _crash(kube: KubeClient, pod: Pod, container: Json, ended: Json) -> Crash:
    name, text, overrun = container["name"], ended.get("message", ""), ""
    path = PODS.path(pod.metadata.name, namespace=pod.metadata.namespace, subresource="log")
    query = {"container": name, "tailLines": "20", "limitBytes": "16384"}
    query["previous"] = str("running" in container["state"]).lower()
    with suppress(ApiError):
        text = text or (await kube.request("GET", path, query=query)).decode(errors="replace")
    lines = ["", *filter(None, map(str.strip, text.splitlines()))]
    words = next((line for line in reversed(lines) if "/dev/" in line), lines[-1])
    how = f"{ended.get('reason', 'Error')}, exit code {ended.get('exitCode', 'unknown')}"
    killed = ended.get("exitCode") == _KILLED and ended.get("reason") != "OOMKilled"
    for event in await warnings_about(kube, pod) if killed else ():
        is_its = event.reason == "GPUMemoryExceeded" and event.message.startswith(
            f"container {name} "
        )
        if is_its and (event.last_timestamp or "") >= (ended.get("startedAt") or ""):
            overrun = event.message
    return Crash(name, how, container.get("restartCount", 0), words[:300], overrun)
