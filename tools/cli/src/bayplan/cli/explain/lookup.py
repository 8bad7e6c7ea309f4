"""Finds a pod, and what the API server knows about its troubles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bayplan.cli.explain.dra_objects import DraObjects, expressions, read_dra_objects
from bayplan.cli.explain.owners import Rollout, Workload, find_rollout
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import AnyObject, KubeObject, Metadata, Pod, PodSpec, Quantity
from bayplan.common.kube.resources import EVENTS, PODS, Resource
from bayplan.dra.api import ResourceApi, discover
from bayplan.node.claims import claim_names, claims_by_entry

# Warnings that never keep a pod from starting.
_ADVISORY = (
    "MissingClusterDNS",
    "DNSConfigForming",
    "CheckLimitsForResolvConf",
    "PlacementLimited",
)


@dataclass(frozen=True, kw_only=True)
class DeviceChoice:
    """What a request asks for, or one entry of its `firstAvailable`."""

    device_class: str
    count: int = 1
    selectors: Sequence[str] = ()
    capacity: Mapping[str, Quantity] = field(default_factory=dict)
    admin: bool = False


@dataclass(frozen=True, kw_only=True)
class Claim:
    name: str
    """Empty while it has not been made from its template."""
    exists: bool = True
    allocated: bool = False
    missing_template: str = ""
    spec: Json = field(default_factory=dict)

    @property
    def requests(self) -> dict[str, list[DeviceChoice]]:
        """By name. Any one choice would satisfy the request."""
        return {
            request["name"]: [
                DeviceChoice(
                    device_class=choice["deviceClassName"],
                    count=choice.get("count") or 1,
                    selectors=expressions(choice),
                    capacity=choice.get("capacity", {}).get("requests", {}),
                    admin=bool(choice.get("adminAccess")),
                )
                # Before v1beta2 a request holds its one choice's fields itself.
                for choice in request.get("firstAvailable") or [request.get("exactly", request)]
            ]
            for request in self.spec.get("devices", {}).get("requests", ())
        }


@dataclass(frozen=True)
class PodFacts:
    pod: Pod
    claims: Mapping[str, Claim] = field(default_factory=dict)
    """By their entries in the pod's spec; the claim for its extended resources by its name."""
    warnings: Sequence[str] = ()
    """The newest warning event of each kind."""
    dra: DraObjects = field(default_factory=DraObjects)
    """Read only for a pod that waits."""
    rollout: Rollout | None = None
    workload: Workload | None = None
    """What the user named, if not the pod itself."""
    unreadable: Sequence[str] = ()
    """The kinds that would have told more, and that could not be read."""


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
    facts, api = PodFacts(pod), None
    try:
        api = await discover(kube)
        facts = replace(facts, claims=await _claims(kube, api, pod) if api else {})
    except ApiError:
        facts = replace(facts, unreadable=["ResourceClaims"] * bool(pod.spec.resource_claims))
    if pod.status.phase != "Pending":
        return facts
    with suppress(ApiError):
        facts = replace(facts, warnings=await _warnings(kube, pod))
    with suppress(ApiError):
        facts = replace(facts, rollout=await find_rollout(kube, pod))
    asked = (name for each in pod.all_containers for name in each.resources.requested)
    if facts.claims or any("/" in name for name in asked):
        dra = await read_dra_objects(kube, api)
        kinds = (("DeviceClasses", dra.classes), ("ResourceSlices", dra.devices))
        unreadable = [kind for kind, found in kinds if found is None]
        facts = replace(facts, dra=dra, unreadable=[*facts.unreadable, *unreadable])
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


async def _claims(kube: KubeClient, api: ResourceApi, pod: Pod) -> dict[str, Claim]:
    namespace, names = pod.metadata.namespace, claims_by_entry(pod)
    names |= {name: name for name in claim_names(pod) if name not in names.values()}
    claims = {}
    for entry, name in names.items():
        found = await kube.find(api.claims, name, AnyObject, namespace=namespace)
        claims[entry] = (
            Claim(name=name, allocated="allocation" in found.status, spec=found.spec)
            if found
            else Claim(name=name, exists=False)
        )
    templates = Resource(api.claims.group, api.version, "resourceclaimtemplates")
    for each in pod.spec.resource_claims:
        if each.name not in claims:
            template, missing = each.resource_claim_template_name, False
            with suppress(ApiError):
                missing = not await kube.find(templates, template, KubeObject, namespace=namespace)
            claims[each.name] = Claim(name="", exists=False, missing_template=template * missing)
    return claims
