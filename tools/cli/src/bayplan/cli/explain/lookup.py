"""Finds a pod, and what the API server knows about its troubles."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bayplan.cli.access import CommandError
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import AnyObject, KubeObject, Metadata, Pod, PodSpec
from bayplan.common.kube.resources import EVENTS, PODS, Resource

DRA_GROUP = "resource.k8s.io"
# Warnings that never keep a pod from starting.
_ADVISORY = (
    "MissingClusterDNS",
    "DNSConfigForming",
    "CheckLimitsForResolvConf",
    "PlacementLimited",
)
_SELECTED_RESOURCE = re.compile(r'\.resource == "([^"]+)"')


@dataclass(frozen=True, kw_only=True)
class DeviceRequest:
    """One request of a ResourceClaim."""

    device_class: str
    count: int
    class_exists: bool = True
    resource: str = ""
    """Where the class is one of bayplan's."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    entry: str
    """Its name within the pod."""
    name: str
    exists: bool = True
    allocated: bool = False
    requests: Sequence[DeviceRequest] = ()


@dataclass(frozen=True)
class PodFacts:
    pod: Pod
    claims: Sequence[Claim] = ()
    warnings: Sequence[str] = ()
    """The newest warning event of each kind."""


class _Event(KubeObject, frozen=True):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


async def look_up_pod(kube: KubeClient, namespace: str | None, name: str) -> PodFacts:
    """None for `namespace` searches them all. Claims and events need rights of their own."""
    if namespace is None:
        found = (await kube.list_all(PODS, Pod, fields=f"metadata.name={name}")).items
    else:
        found = list(filter(None, [await kube.find(PODS, name, Pod, namespace=namespace)]))
    pod = _only(found, namespace, name)
    claims: list[Claim] = []
    warnings: list[str] = []
    with suppress(ApiError):
        claims = await _claims(kube, pod)
    if pod.status.phase == "Pending":
        with suppress(ApiError):
            warnings = await _warnings(kube, pod)
    return PodFacts(pod, claims, warnings)


def pod_in_reports(nodes: Sequence[NodeReports], namespace: str | None, name: str) -> PodFacts:
    """The little that a node knows of a pod, for use without a cluster."""
    found = {
        ref.namespace: Pod(
            metadata=Metadata(namespace=ref.namespace, name=name, uid=ref.uid),
            spec=PodSpec(node_name=node.name),
        )
        for node in nodes
        for ref in (
            *(each.pod for each in node.report("orm").placements.pods),
            *(each.pod for each in node.holdings.pods),
        )
        if ref.name == name and namespace in (None, ref.namespace)
    }
    return PodFacts(_only(list(found.values()), namespace, name))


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


async def _claims(kube: KubeClient, pod: Pod) -> list[Claim]:
    if not pod.spec.resource_claims or not (versions := await kube.served_versions(DRA_GROUP)):
        return []
    generated = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    kind = Resource(DRA_GROUP, versions[0], "resourceclaims")
    claims = []
    for entry in pod.spec.resource_claims:
        name = entry.resource_claim_name or generated.get(entry.name, "")
        found = (
            await kube.find(kind, name, AnyObject, namespace=pod.key.namespace) if name else None
        )
        if not found:
            claims.append(Claim(entry=entry.name, name=name, exists=False))
            continue
        asked = found.spec.get("devices", {}).get("requests", ())
        requests = [await _request(kube, versions[0], each) for each in asked]
        allocated = "allocation" in found.status
        claims.append(Claim(entry=entry.name, name=name, allocated=allocated, requests=requests))
    return claims


async def _request(kube: KubeClient, version: str, asked: dict[str, Any]) -> DeviceRequest:
    # Of a list of fallbacks, the last is the least that would do.
    exact = asked.get("exactly") or (asked.get("firstAvailable") or [asked])[-1]
    name, count = exact["deviceClassName"], exact.get("count") or 1
    try:
        found = await kube.find(Resource(DRA_GROUP, version, "deviceclasses"), name, AnyObject)
    except ApiError:
        return DeviceRequest(device_class=name, count=count)
    selectors = found.spec.get("selectors", ()) if found else ()
    ours = _SELECTED_RESOURCE.search(" ".join(each["cel"]["expression"] for each in selectors))
    return DeviceRequest(
        device_class=name, count=count, class_exists=bool(found), resource=ours[1] if ours else ""
    )
