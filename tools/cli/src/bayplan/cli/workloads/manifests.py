"""The pods that files of Kubernetes manifests would make. Errors name the file and line."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from bayplan.cli.output import counted, some
from bayplan.cli.workloads.kinds import is_known_workload
from bayplan.cli.workloads.objects import Identity, Object, Warn
from bayplan.cli.workloads.templates import Omission, Workload, workloads_in
from bayplan.cli.workloads.values import check_spelling, get, items, mapping, quantity, text
from bayplan.common.documents import Value
from bayplan.common.errors import ConfigError
from bayplan.common.kube.objects import (
    ClaimUse,
    Container,
    Metadata,
    Pod,
    PodClaim,
    PodSpec,
    Quantity,
    Resources,
)
from bayplan.common.quantity import parse_quantity
from bayplan.dra.claims import ResourceClaim
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY
from bayplan.scheduling import NewPod, NodeRules

MAX_PODS = 5000
MAX_CONTAINERS = 100
_REQUEST_KEYS = ["exactly", "firstAvailable", "deviceClassName", "count", "allocationMode"]
_REQUEST_KEYS += ["selectors", "capacity", "tolerations", "adminAccess"]


@dataclass(frozen=True)
class Manifest:
    """One pod that a workload would make."""

    name: str
    new_pod: NewPod
    """The replicas of one template share this object."""

    @property
    def pod(self) -> Pod:
        return self.new_pod.pod


def manifests_of(
    objects: Sequence[Object], source: str, warn: Warn, others: Iterable[Object] = ()
) -> list[Manifest]:
    """`others` are a cluster's claims and RuntimeClasses, for those that the files lack."""
    known = {each.identity: each.value for each in (*others, *objects)}
    workloads = workloads_in(objects)
    _say_what_is_uncertain(workloads, warn)
    if all(each.omission in (Omission.BLUEPRINT, Omission.NO_SIGN) for each in workloads):
        found = ", ".join(sorted({each.kind for each in objects})) or "nothing"
        raise ConfigError(f"{source} holds no Pod or workload; found {found}")
    manifests: list[Manifest] = []
    seen: dict[Identity, Value] = {}
    for workload, templates in ((w.object, w.templates) for w in workloads if w.templates):
        value, (kind, _, name) = workload.value, workload.identity
        if (
            get(value, "metadata", "name")
            and seen.setdefault(workload.identity, value) is not value
        ):
            raise value.error(f"{kind} {name} is also defined at {seen[workload.identity].place}")
        for template in templates:
            if len(manifests) + template.count > MAX_PODS:
                limit = f"the limit of {MAX_PODS:,} pods"
                raise value.error(f"{kind} {name} takes the plan past {limit}")
            new = read_pod(workload, template.value, known)
            stem = "-".join((name, *template.role))
            names = [name] if kind == "Pod" else [f"{stem}-{n}" for n in range(template.count)]
            manifests += [Manifest(each, new) for each in names]
    return manifests


def uncounted(objects: Sequence[Object]) -> list[str]:
    """The names of the workloads whose pods `manifests_of` leaves out."""
    return [str(w.object) for w in workloads_in(objects) if w.omission is Omission.UNCOUNTABLE]


def _say_what_is_uncertain(workloads: Sequence[Workload], warn: Warn) -> None:
    for each in workloads:
        subject = f"{each.object.value.place}: {each.object}"
        if each.omission is Omission.UNCOUNTABLE:
            warn(f"{subject} is left out: {each.omission}")
        elif each.templates and not is_known_workload(each.object):
            pods = sum(template.count for template in each.templates)
            warn(f"{subject} is of an unknown kind, and is taken to start {counted(pods, 'pod')}")
    for omission, why in (
        (Omission.FINISHED, "left out as finished"),
        (Omission.OWNED, "left out as counted with a controller in the files"),
        (Omission.BLUEPRINT, "left out as starting no pods themselves"),
        (Omission.NO_SIGN, "taken to start no pods"),
    ):
        if names := [str(each.object) for each in workloads if each.omission is omission]:
            warn(f"{why}: {some(names, 3 if omission is Omission.OWNED else None)}")


def read_pod(workload: Object, template: Value, known: Mapping[Identity, Value]) -> NewPod:
    _, namespace, name = workload.identity
    spec = get(template, "spec")
    check_spelling(spec, "containers", "initContainers", "resources", "resourceClaims")
    check_spelling(get(template, "metadata"), "annotations")
    # Knative and its like name a container themselves.
    unnamed = "" if workload.group in ("", "apps", "batch") else "container"
    containers, init_containers = (
        tuple(
            _container(each, unnamed and f"{key.removesuffix('s')}-{index}")
            for index, each in enumerate(items(get(spec, key)))
        )
        for key in ("containers", "initContainers")
    )
    names = [container.name for container in (*init_containers, *containers)]
    if not (spec and containers):
        raise template.error("this pod has no spec.containers")
    if len(names) > MAX_CONTAINERS:
        raise template.error(f"this pod has more than {MAX_CONTAINERS} containers")
    if twice := [name for name in names if names.count(name) > 1]:
        raise template.error(f"this pod has two containers called {twice[0]}")
    annotations = mapping(get(template, "metadata", "annotations"))
    whole_pod = _resources(get(spec, "resources"))
    for device in (each for each in whole_pod.requested if "/" in each):
        raise template.error(f"{device} is in the pod's resources; it belongs in a container's")
    runtime = known.get(Identity("RuntimeClass", "", text(get(spec, "runtimeClassName"))))
    entries = tuple(map(_claim_entry, items(get(spec, "resourceClaims"))))
    pod = Pod(
        metadata=Metadata(
            name=name,
            namespace=namespace,
            annotations={
                k: text(v) for k, v in annotations.items() if k.startswith("bayplan.dev/")
            },
        ),
        spec=PodSpec(
            containers=containers,
            init_containers=init_containers,
            resource_claims=entries,
            resources=whole_pod if whole_pod.requested else None,
            overhead=_amounts(get(spec, "overhead") or get(runtime, "overhead", "podFixed")),
        ),
    )
    claims = {each.name: _claim(each, namespace, known) for each in entries}
    return NewPod(pod, claims, _rules(spec))


def _container(value: Value, default_name: str) -> Container:
    if not (name := text(get(value, "name")) or default_name):
        raise value.error("this container has no name")
    if misplaced := get(value, "limits") or get(value, "requests"):
        raise misplaced.error("requests and limits belong under the container's `resources`")
    check_spelling(value, "resources", "restartPolicy")
    return Container(name, _resources(get(value, "resources")), text(get(value, "restartPolicy")))


def _resources(value: Value | None) -> Resources:
    for key, item in mapping(value).items():
        if key not in ("requests", "limits", "claims"):
            raise item.error(f"resources has requests, limits and claims, but no {key!r}")
    requests, limits = (_amounts(get(value, key)) for key in ("requests", "limits"))
    for name, item in mapping(get(value, "requests")).items():
        if name in limits and parse_quantity(requests[name]) > parse_quantity(limits[name]):
            raise item.error(f"the request for {name} is above its limit, {limits[name]}")
        is_extended = "/" in name and "kubernetes.io/" not in name
        if is_extended and parse_quantity(requests[name]) != parse_quantity(limits.get(name, -1)):
            raise item.error(f"{name} needs a limit, equal to its request")
    claims = tuple(
        ClaimUse(text(get(use, "name")), text(get(use, "request")))
        for use in items(get(value, "claims"))
    )
    return Resources(requests, limits, claims)


def _amounts(value: Value | None) -> dict[str, Quantity]:
    for name, item in mapping(value).items():
        known = name in (CPU, MEMORY, "ephemeral-storage") or name.startswith(HUGE_PAGES)
        if not known and "/" not in name:
            raise item.error(f"{name!r} is not a resource; try cpu, memory or example.com/gpu")
    return {name: quantity(name, item) for name, item in sorted(mapping(value).items())}


def _claim_entry(entry: Value) -> PodClaim:
    source = get(entry, "source") or entry  # As Kubernetes 1.30 has it.
    names = (text(get(source, key)) for key in ("resourceClaimName", "resourceClaimTemplateName"))
    return PodClaim(text(get(entry, "name")), next(names), next(names))


def _claim(
    entry: PodClaim, namespace: str, known: Mapping[Identity, Value]
) -> ResourceClaim | None:
    name = entry.resource_claim_name or entry.resource_claim_template_name
    kind = "ResourceClaim" if entry.resource_claim_name else "ResourceClaimTemplate"
    if not (found := known.get(Identity(kind, namespace, name))):
        return None
    spec = get(found, "spec") if entry.resource_claim_name else get(found, "spec", "spec")
    _check_claim(spec)
    try:
        claim = ResourceClaim.of(_plain(spec) if spec else {}, name, namespace)
        claim.check()
    except ValueError as error:
        raise found.error(f"{kind} {name}: {error}") from None
    return claim


def _check_claim(spec: Value | None) -> None:
    check_spelling(spec, "devices")
    check_spelling(devices := get(spec, "devices"), "requests", "constraints")
    for constraint in items(get(devices, "constraints")):
        check_spelling(constraint, "requests", "matchAttribute", "distinctAttribute")
    for request in items(get(devices, "requests")):
        for part in (request, get(request, "exactly"), *items(get(request, "firstAvailable"))):
            check_spelling(part, *_REQUEST_KEYS)


def _rules(spec: Value) -> NodeRules:
    try:
        return msgspec.convert(_plain(spec), NodeRules, strict=False)
    except ValueError as error:
        raise spec.error(f"in this pod's spec: {error}") from None


def _plain(value: Value) -> Any:
    """Without nulls, and with every scalar as text, which the reader converts as it needs."""
    if isinstance(value.content, dict):
        return {key: _plain(each) for key, each in value.content.items() if not each.is_null}
    return value.content if isinstance(value.content, str) else [*map(_plain, value.content)]
