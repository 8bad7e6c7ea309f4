"""From a workload to its pods, and from a pod to the rollout that it is part of."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from bayplan.cli.access import list_if_allowed
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import AnyObject, KubeObject, OwnerReference, Pod
from bayplan.common.kube.resources import EVENTS, PODS, Resource

_KINDS = {
    "Deployment": Resource("apps", "v1", "deployments"),
    "ReplicaSet": Resource("apps", "v1", "replicasets"),
    "StatefulSet": Resource("apps", "v1", "statefulsets"),
    "DaemonSet": Resource("apps", "v1", "daemonsets"),
    "Job": Resource("batch", "v1", "jobs"),
    "CronJob": Resource("batch", "v1", "cronjobs"),
}
_SHORT_NAMES = {
    "po": "pod",
    "deploy": "deployment",
    "rs": "replicaset",
    "sts": "statefulset",
    "ds": "daemonset",
    "cj": "cronjob",
    "lws": "leaderworkerset",
}
_REVISION = "deployment.kubernetes.io/revision"
_TEMPLATE_HASH = "controller-revision-hash"


@dataclass(frozen=True)
class Reference:
    """What the user named: `deploy/web` has the kind "deployment"."""

    kind: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        kind, _, name = text.rpartition("/")
        kind = kind.lower().partition(".")[0] or "pod"
        return cls(_SHORT_NAMES.get(kind, kind), name)

    def is_a(self, kind: str) -> bool:
        return self.kind in (kind.lower(), f"{kind.lower()}s", f"{kind.lower()}es")


@dataclass(frozen=True)
class Owner:
    """The controller that the user named, such as a Deployment, with its pods."""

    kind: str
    name: str
    pods: Sequence[Pod]
    """The one most in need of an explanation first."""
    wanted: int = 0
    failure: str = ""
    """Why its controller cannot create the pods that it lacks."""

    @property
    def missing(self) -> int:
        present = sum(not pod.finished for pod in self.pods)
        return max(self.wanted - present, 0) if self.failure else 0


@dataclass(frozen=True)
class Rollout:
    """A rolling update that stops no old pod until a new one is ready."""

    owner: str
    old_pods: frozenset[str]
    """Each as namespace/name."""
    remedy: str


class Event(KubeObject, frozen=True):
    """What a Kubernetes Event says, and when it was last said."""

    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


async def find_workload(kube: KubeClient, namespace: str | None, target: Reference) -> Owner:
    """Any kind will do, since the pods' owner references lead to it. Raises CommandError."""
    pods = (await kube.list_all(PODS, Pod, namespace=namespace or "")).items
    between: dict[str, KubeObject] = {}  # Such as a Deployment's ReplicaSets, by UID.
    for kind in {ref.kind for pod in pods for ref in pod.metadata.owner_references}:
        if kind in _KINDS:
            with suppress(ApiError):
                listed = await kube.list_all(_KINDS[kind], KubeObject, namespace=namespace or "")
                between |= {each.metadata.uid: each for each in listed.items}

    def owners(owned: KubeObject, depth: int = 4) -> Iterator[OwnerReference]:
        """`depth` ends a circle of references."""
        for ref in owned.metadata.owner_references:
            yield ref
            if depth and ref.uid in between:
                yield from owners(between[ref.uid], depth - 1)

    found = {
        pod.key: (pod, ref.kind)
        for pod in pods
        for ref in owners(pod)
        if ref.name == target.name and target.is_a(ref.kind)
    }
    if not found:
        raise CommandError(await _why_no_pod(kube, namespace, target))
    kind = next(iter(found.values()))[1]
    if len(namespaces := sorted({key.namespace for key in found})) > 1:
        where = ", ".join(namespaces)
        raise CommandError(f"there is a {kind} {target.name} in each of {where}; choose with -n")
    own = sorted((pod for pod, _ in found.values()), key=_need_of_explaining, reverse=True)
    if kind in _KINDS:
        with suppress(ApiError):
            whole = await kube.get(_KINDS[kind], target.name, AnyObject, namespace=namespaces[0])
            present = sum(not pod.finished for pod in own)
            return Owner(
                kind, target.name, own, _wanted(whole), await _failure(kube, whole, present)
            )
    return Owner(kind, target.name, own)


async def warnings_about(kube: KubeClient, about: KubeObject) -> list[Event]:
    """An object's warning events, oldest first. Empty where they cannot be read."""
    namespace, uid = about.metadata.namespace, about.metadata.uid
    fields = f"involvedObject.uid={uid},type=Warning"
    events = await list_if_allowed(kube, EVENTS, Event, namespace=namespace, fields=fields)
    return sorted(events or (), key=lambda event: event.last_timestamp or "")


async def find_rollout(kube: KubeClient, pod: Pod) -> Rollout | None:
    """None unless the pod is a new one that old ones wait for. Raises ApiError."""
    owner = await _controller(kube, pod, "ReplicaSet", "DaemonSet")
    if owner is None:
        return None
    namespace, name = pod.metadata.namespace, owner.metadata.name
    if rolling := owner.spec.get("updateStrategy", {}).get("rollingUpdate"):
        if not _scaled(rolling.get("maxSurge", 0), 1, up=True):
            return None
        revision = pod.metadata.labels.get(_TEMPLATE_HASH)
        siblings = await _pods_of(kube, namespace, {owner.metadata.uid})
        old = (n for n, p in siblings.items() if p.metadata.labels.get(_TEMPLATE_HASH) != revision)
        return Rollout(f"DaemonSet {name}", frozenset(old), "maxSurge: 0 and maxUnavailable: 1")
    deployment = await _controller(kube, owner, "Deployment")
    if not deployment or not _waits_for_new_pods(deployment.spec, deployment.status):
        return None
    if owner.metadata.annotations.get(_REVISION) != deployment.metadata.annotations.get(_REVISION):
        return None
    replica_sets = await kube.list_all(_KINDS["ReplicaSet"], KubeObject, namespace=namespace)
    earlier = {
        each.metadata.uid
        for each in replica_sets.items
        if _is_owned(each, {deployment.metadata.uid}) and each.metadata.uid != owner.metadata.uid
    }
    old_pods = frozenset(await _pods_of(kube, namespace, earlier))
    return Rollout(f"Deployment {deployment.metadata.name}", old_pods, "strategy: {type: Recreate}")


def _need_of_explaining(pod: Pod) -> tuple[bool, int, str]:
    statuses = pod.status.container_statuses
    running = pod.status.phase == "Running" and all("running" in each.state for each in statuses)
    # A controller leaves failed pods behind, so one that waits now matters more.
    urgency = 1 if pod.status.phase == "Failed" else 0 if pod.finished else 2 if running else 3
    return not pod.metadata.deletion_timestamp, urgency, pod.metadata.creation_timestamp or ""


async def _why_no_pod(kube: KubeClient, namespace: str | None, target: Reference) -> str:
    kind = next(filter(target.is_a, _KINDS), "")
    where = f"namespace {namespace}" if namespace else "any namespace"
    if not (kind and namespace):
        hint = f"; for a pod in namespace {target.kind}, write {target.name} -n {target.kind}"
        return f"no pod in {where} belongs to a {target.kind} {target.name}" + hint * (not kind)
    found = await kube.find(_KINDS[kind], target.name, AnyObject, namespace=namespace)
    if found is None:
        return f"there is no {kind} {target.name} in {where}; -A looks in all"
    failure = await _failure(kube, found, 0)
    return f"{kind} {namespace}/{target.name} has no pod" + f": {failure}" * bool(failure)


def _wanted(workload: AnyObject) -> int:
    """How many pods it should have now."""
    spec, status = workload.spec, workload.status
    if (at_once := spec.get("parallelism")) is not None:
        return int(min(at_once, spec.get("completions", at_once) - status.get("succeeded", 0)))
    return int(spec.get("replicas", status.get("desiredNumberScheduled", 0)))


async def _failure(kube: KubeClient, workload: AnyObject, present: int) -> str:
    """Deployments and ReplicaSets say it in a condition, and other kinds only in an event."""
    for each in workload.status.get("conditions", ()):
        if each["type"] in ("ReplicaFailure", "Failed") and each["status"] == "True":
            return str(each.get("message", ""))
    events = await warnings_about(kube, workload) if present < _wanted(workload) else []
    return {each.reason: each.message for each in events}.get("FailedCreate", "")


async def _controller(kube: KubeClient, owned: KubeObject, *kinds: str) -> AnyObject | None:
    if not (ref := owned.controller) or ref.kind not in kinds:
        return None
    return await kube.find(
        _KINDS[ref.kind], ref.name, AnyObject, namespace=owned.metadata.namespace
    )


def _waits_for_new_pods(spec: Json, status: Json) -> bool:
    """Whether stopping one more old pod would break the Deployment's maxUnavailable."""
    if not (rolling := spec.get("strategy", {}).get("rollingUpdate")):
        return False
    replicas = spec.get("replicas", 1)
    may_be_down = _scaled(rolling.get("maxUnavailable", 0), replicas, up=False)
    return bool(status.get("availableReplicas", 0) <= replicas - may_be_down)


def _scaled(amount: int | str, replicas: int, *, up: bool) -> int:
    """A count, or a percentage of the replicas."""
    if isinstance(amount, int):
        return amount
    share = int(amount.removesuffix("%")) * replicas / 100
    return math.ceil(share) if up else math.floor(share)


async def _pods_of(kube: KubeClient, namespace: str, owner_uids: set[str]) -> dict[str, Pod]:
    """Those that are not terminating, by namespace/name."""
    pods = (await kube.list_all(PODS, Pod, namespace=namespace)).items
    own = (pod for pod in pods if _is_owned(pod, owner_uids))
    return {"/".join(pod.key): pod for pod in own if not pod.metadata.deletion_timestamp}


def _is_owned(owned: KubeObject, owner_uids: set[str]) -> bool:
    return any(ref.uid in owner_uids for ref in owned.metadata.owner_references)
