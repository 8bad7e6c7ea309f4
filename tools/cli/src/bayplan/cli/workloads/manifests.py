"""The pods that files of Kubernetes manifests would make. Errors name the file and line."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bayplan.cli.output import counted, some
from bayplan.cli.workloads.kinds import is_known_workload
from bayplan.cli.workloads.objects import Identity, Object, Warn
from bayplan.cli.workloads.templates import Omission, Workload, workloads_in
from bayplan.cli.workloads.values import (
    check_spelling,
    count,
    get,
    items,
    mapping,
    quantity,
    text,
    texts,
)
from bayplan.common.documents import Value
from bayplan.common.errors import ConfigError
from bayplan.common.kube.objects import ClaimUse, Container, Metadata, Pod, PodSpec, Resources
from bayplan.common.quantity import parse_quantity, units
from bayplan.placement.grants import resource_name
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY, memory_type

MAX_PODS = 5000
MAX_CONTAINERS = 100
_NUMA_ATTRIBUTES = ("numaNode", "numaNodeID")


@dataclass(frozen=True)
class DeviceRequest:
    """A request of a claim, or one of its `firstAvailable` choices."""

    name: str
    """A choice is named request/subrequest."""
    class_name: str
    count: int | None
    """None asks for all of the node's."""
    capacity: Mapping[str, int] = field(default_factory=dict)
    """By resource name, as in a container's requests."""
    admin_access: bool = False
    selectors: Sequence[str] = ()


@dataclass(frozen=True)
class Claim:
    """What a pod's entry in resourceClaims stands for."""

    source: str
    """The ResourceClaim's or the template's name."""
    shared: bool
    requests: Mapping[str, Sequence[DeviceRequest]] | None = None
    """Each request's choices, best first. None if the claim was not found."""
    together: Sequence[frozenset[str]] = ()
    """Sets of requests that must be on one NUMA node."""
    apart: Sequence[frozenset[str]] = ()
    """Sets of requests that must each be on another NUMA node."""
    unchecked: bool = False
    """It has selectors or other constraints, which a plan does not fully evaluate."""
    node: str = ""
    """Where a shared claim is already allocated and in use."""


@dataclass(frozen=True)
class Manifest:
    name: str
    pod: Pod
    """The replicas of one template share this object."""
    spec: Value
    """As written, for what only a live node is checked against."""
    claims: Mapping[str, Claim] = field(default_factory=dict)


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
            first = read_manifest(workload, template.value, known)
            stem = "-".join((name, *template.role))
            names = [name] if kind == "Pod" else [f"{stem}-{n}" for n in range(template.count)]
            manifests += [replace(first, name=each) for each in names]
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


def read_manifest(workload: Object, template: Value, known: Mapping[Identity, Value]) -> Manifest:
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
    runtime = known.get(Identity("RuntimeClass", "", text(get(spec, "runtimeClassName"))))
    pod = Pod(
        metadata=Metadata(
            namespace=namespace,
            annotations={
                k: text(v) for k, v in annotations.items() if k.startswith("bayplan.dev/")
            },
        ),
        spec=PodSpec(
            containers=containers,
            init_containers=init_containers,
            resources=whole_pod if whole_pod.requested else None,
            overhead={**_amounts(get(spec, "overhead") or get(runtime, "overhead", "podFixed"))},
        ),
    )
    claims = {
        text(get(entry, "name")): _claim(entry, namespace, known)
        for entry in items(get(spec, "resourceClaims"))
    }
    return Manifest(name, pod, spec, claims)


def _container(value: Value, default_name: str) -> Container:
    if not (name := text(get(value, "name")) or default_name):
        raise value.error("this container has no name")
    if misplaced := get(value, "limits") or get(value, "requests"):
        raise misplaced.error("requests and limits belong under the container's `resources`")
    check_spelling(value, "resources", "restartPolicy")
    return Container(
        name=name,
        resources=_resources(get(value, "resources")),
        restart_policy=text(get(value, "restartPolicy")),
    )


def _resources(value: Value | None) -> Resources:
    for key, item in mapping(value).items():
        if key not in ("requests", "limits", "claims"):
            raise item.error(f"resources has requests, limits and claims, but no {key!r}")
    requests, limits = (_amounts(get(value, key)) for key in ("requests", "limits"))
    for name, item in mapping(get(value, "requests")).items():
        if name in limits and parse_quantity(requests[name]) > parse_quantity(limits[name]):
            raise item.error(f"the request for {name} is above its limit, {limits[name]}")
    claims = tuple(
        ClaimUse(text(get(use, "name")), text(get(use, "request")))
        for use in items(get(value, "claims"))
    )
    return Resources(requests={**requests}, limits={**limits}, claims=claims)


def _amounts(value: Value | None) -> dict[str, str]:
    for name, item in mapping(value).items():
        known = name in (CPU, MEMORY, "ephemeral-storage") or name.startswith(HUGE_PAGES)
        if not known and "/" not in name:
            raise item.error(f"{name!r} is not a resource; try cpu, memory or example.com/gpu")
    return {name: quantity(name, item) for name, item in sorted(mapping(value).items())}


def _claim(entry: Value, namespace: str, known: Mapping[Identity, Value]) -> Claim:
    entry = get(entry, "source") or entry  # As Kubernetes 1.30 has it.
    shared = text(get(entry, "resourceClaimName"))
    source = shared or text(get(entry, "resourceClaimTemplateName"))
    kind = "ResourceClaim" if shared else "ResourceClaimTemplate"
    if not (found := known.get(Identity(kind, namespace, source))):
        return Claim(source, bool(shared))
    devices = get(found, "spec", "devices") if shared else get(found, "spec", "spec", "devices")
    requests, unchecked = {}, False
    for request in items(get(devices, "requests")):
        name, listed = text(get(request, "name")), items(get(request, "firstAvailable"))
        choices = {f"{name}/{text(get(each, 'name'))}": each for each in listed}
        choices = choices or {name: get(request, "exactly") or request}
        requests[name] = [_device_request(*choice) for choice in choices.items()]
        unchecked |= any(get(choice, "selectors") for choice in choices.values())
    groups: dict[str, list[frozenset[str]]] = {"matchAttribute": [], "distinctAttribute": []}
    for constraint in items(get(devices, "constraints")):
        key = next((k for k in groups if text(get(constraint, k)).endswith(_NUMA_ATTRIBUTES)), None)
        names = [name.partition("/")[0] for name in texts(get(constraint, "requests"))]
        if key:
            groups[key].append(frozenset(requests.keys() & (names or requests)))
        unchecked |= not key
    together, apart = groups.values()
    return Claim(source, bool(shared), requests, together, apart, unchecked, _node_in_use(found))


def _device_request(name: str, value: Value) -> DeviceRequest:
    wants_all = text(get(value, "allocationMode")) == "All"
    capacity = {
        memory_type(resource_name(key)) if key != CPU else CPU: units(quantity(key, item))
        for key, item in mapping(get(value, "capacity", "requests")).items()
    }
    return DeviceRequest(
        name=name,
        class_name=text(get(value, "deviceClassName")),
        count=None if wants_all else count(get(value, "count"), 1),
        capacity=capacity,
        admin_access=text(get(value, "adminAccess")).lower() == "true",
        selectors=[text(get(each, "cel", "expression")) for each in items(get(value, "selectors"))],
    )


def _node_in_use(claim: Value) -> str:
    terms = items(get(claim, "status", "allocation", "nodeSelector", "nodeSelectorTerms"))
    fields = [each for term in terms for each in items(get(term, "matchFields"))]
    names = [name for each in fields for name in texts(get(each, "values"))]
    return names[0] if names and get(claim, "status", "reservedFor") else ""
