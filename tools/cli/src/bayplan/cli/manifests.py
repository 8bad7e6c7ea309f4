"""The pods that a file of Kubernetes manifests would make. Errors name the file and line."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from bayplan.common.documents import MAX_BYTES, Value, parse_values, read_values
from bayplan.common.errors import ConfigError
from bayplan.common.kube.objects import (
    ClaimUse,
    Container,
    Metadata,
    Pod,
    PodSpec,
    Quantity,
    Resources,
)
from bayplan.common.quantity import parse_quantity

MAX_PODS = 5000
MAX_CONTAINERS = 100
_WORKLOADS = (
    *("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController"),
    *("Job", "CronJob"),
)


@dataclass(frozen=True)
class Claim:
    """What a pod's entry in resourceClaims stands for."""

    source: str
    """The ResourceClaim's or the template's name."""
    shared: bool
    counts: tuple[tuple[str, int], ...] | None = None
    """(DeviceClass, how many); None if the files do not say."""


@dataclass(frozen=True)
class Manifest:
    name: str
    pod: Pod
    claims: Mapping[str, Claim] = field(default_factory=dict)


def read_manifests(
    paths: Iterable[Path], warn: Callable[[str], None] = lambda message: None
) -> list[Manifest]:
    """In order, with workloads expanded to their replicas. The path "-" is standard input."""
    paths = list(paths)
    objects = [each for path in paths for value in _read(path) for each in _objects(value)]
    claims = {_identity(each): each for each in objects if _kind(each).startswith("ResourceClaim")}
    manifests: list[Manifest] = []
    seen: dict[tuple[str, str, str], Value] = {}
    for each in objects:
        if not (found := _template(each)):
            if _has_containers(each):
                warn(f"{each.place}: this {_kind(each)} is left out: its pods cannot be counted")
            continue
        template, count = found
        kind, namespace, name = identity = _identity(each)
        if _get(each, "metadata", "name") and seen.setdefault(identity, each) is not each:
            raise each.error(f"{kind} {name} is also defined at {seen[identity].place}")
        if len(manifests) + count > MAX_PODS:
            raise each.error(f"{kind} {name} takes the plan past the limit of {MAX_PODS:,} pods")
        first = Manifest(name, _pod(template, namespace), _claims(template, namespace, claims))
        names = [name] if kind == "Pod" else [f"{name}-{number}" for number in range(count)]
        manifests += [replace(first, name=name) for name in names]
    if not manifests and not seen:
        kinds = ", ".join(sorted({_kind(each) for each in objects})) or "nothing"
        raise ConfigError(f"{', '.join(map(str, paths))} holds no Pod or workload; found {kinds}")
    return manifests


def _read(path: Path) -> list[Value]:
    if path == Path("-"):
        return parse_values(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    return read_values(path)


def _objects(value: Value) -> Iterator[Value]:
    """Opens arrays, and the Lists that `kubectl get` prints."""
    if isinstance(value.content, list):
        items = value.content
    elif isinstance(value.content, str) or not _kind(value):
        raise value.error("this is not a Kubernetes object: it has no kind")
    elif _kind(value).endswith("List") and "items" in value.content:
        # The API server leaves the kind out of a PodList's items.
        kind = {"kind": replace(value, content=_kind(value).removesuffix("List"))}
        items = [replace(i, content=kind | _mapping(i)) for i in _list(_get(value, "items"))]
    else:
        yield value
        return
    for item in items:
        yield from _objects(item)


def _kind(value: Value) -> str:
    return _text(_get(value, "kind"))


def _identity(value: Value) -> tuple[str, str, str]:
    metadata = _get(value, "metadata")
    name = _text(_get(metadata, "name")) or _text(_get(metadata, "generateName")).rstrip("-")
    return _kind(value), _text(_get(metadata, "namespace")) or "default", name or "unnamed"


def _template(value: Value) -> tuple[Value, int] | None:
    """The pod, and how many of it could be on a node at once. None for other kinds of object."""
    kind = _kind(value)
    if kind == "Pod":
        return value, 1
    if right := next((k for k in ("Pod", *_WORKLOADS) if k.lower() == kind.lower() != ""), None):
        if right != kind:
            raise value.error(f"the kind {kind} is spelled {right}")
    elif isinstance(_probe(value, "spec", "containers"), list) and _is_core(value):
        raise value.error(f"this {kind} has containers as a Pod does; is its kind misspelled?")
    elif not isinstance(_probe(value, "spec", "template", "spec", "containers"), list):
        return None  # Custom workloads that are shaped like a Deployment count as one.
    spec = _get(value, "spec", "jobTemplate", "spec") if kind == "CronJob" else _get(value, "spec")
    if kind in _WORKLOADS:
        _check_spelling(spec, "replicas", "parallelism", "completions", "template")
    if not (template := _get(spec, "template")):
        raise value.error(f"this {kind} has no pod template")
    if kind in ("Job", "CronJob"):
        count = _count(_get(spec, "parallelism"), 1)
        return template, min(count, _count(_get(spec, "completions"), count))
    return template, _count(_get(spec, "replicas"), 1)


def _is_core(value: Value) -> bool:
    """Custom kinds have a group in their apiVersion."""
    return "/" not in _text(_get(value, "apiVersion"))


def _has_containers(value: Value) -> bool:
    if isinstance(value.content, dict):
        listed = isinstance(_probe(value, "containers"), list)
        return listed or any(map(_has_containers, value.content.values()))
    return isinstance(value.content, list) and any(map(_has_containers, value.content))


def _check_spelling(value: Value | None, *keys: str) -> None:
    """Most keys mean nothing to a plan. A near miss of one that does would change it unseen."""
    spellings = {key.lower(): key for key in keys}
    for key, item in _mapping(value).items():
        if key not in keys and (near := get_close_matches(key[:40].lower(), spellings, 1, 0.87)):
            raise item.error(f"there is no {key[:40]!r} here; did you mean {spellings[near[0]]}?")


def _pod(template: Value, namespace: str) -> Pod:
    spec = _get(template, "spec")
    _check_spelling(spec, "containers", "initContainers", "resources", "resourceClaims")
    _check_spelling(_get(template, "metadata"), "annotations")
    containers, init_containers = (
        tuple(map(_container, _list(_get(spec, key)))) for key in ("containers", "initContainers")
    )
    names = [container.name for container in (*init_containers, *containers)]
    if not containers:
        raise template.error("this pod has no spec.containers")
    if len(names) > MAX_CONTAINERS:
        raise template.error(f"this pod has more than {MAX_CONTAINERS} containers")
    if twice := [name for name in names if names.count(name) > 1]:
        raise template.error(f"this pod has two containers called {twice[0]}")
    annotations = _mapping(_get(template, "metadata", "annotations"))
    whole_pod = _resources(_get(spec, "resources"))
    return Pod(
        metadata=Metadata(
            namespace=namespace,
            annotations={
                k: _text(v) for k, v in annotations.items() if k.startswith("bayplan.dev/")
            },
        ),
        spec=PodSpec(
            containers=containers,
            init_containers=init_containers,
            resources=whole_pod if whole_pod.requested else None,
        ),
    )


def _container(value: Value) -> Container:
    if not (name := _text(_get(value, "name"))):
        raise value.error("this container has no name")
    if misplaced := _get(value, "limits") or _get(value, "requests"):
        raise misplaced.error("requests and limits belong under the container's `resources`")
    _check_spelling(value, "resources", "restartPolicy")
    return Container(
        name=name,
        resources=_resources(_get(value, "resources")),
        restart_policy=_text(_get(value, "restartPolicy")),
    )


def _resources(value: Value | None) -> Resources:
    for key, item in _mapping(value).items():
        if key not in ("requests", "limits", "claims"):
            raise item.error(f"resources has requests, limits and claims, but no {key!r}")
    requests, limits = (
        {name: _quantity(name, item) for name, item in sorted(_mapping(_get(value, key)).items())}
        for key in ("requests", "limits")
    )
    for name, item in _mapping(_get(value, "requests")).items():
        if name in limits and parse_quantity(requests[name]) > parse_quantity(limits[name]):
            raise item.error(f"the request for {name} is above its limit, {limits[name]}")
    claims = tuple(ClaimUse(_text(_get(use, "name"))) for use in _list(_get(value, "claims")))
    return Resources(requests=requests, limits=limits, claims=claims)


def _quantity(name: str, value: Value) -> Quantity:
    known = name in ("cpu", "memory", "ephemeral-storage") or name.startswith("hugepages-")
    if not known and "/" not in name:
        raise value.error(f"{name!r} is not a resource; try cpu, memory or example.com/gpu")
    try:
        amount = parse_quantity(_text(value))
    except ValueError as error:
        raise value.error(f"{name}: {error}") from None
    if amount < 0:
        raise value.error(f"{name}: {_text(value)} is negative")
    return _text(value)


def _claims(
    template: Value, namespace: str, known: Mapping[tuple[str, str, str], Value]
) -> dict[str, Claim]:
    claims = {}
    for entry in _list(_get(template, "spec", "resourceClaims")):
        shared = _text(_get(entry, "resourceClaimName"))
        source = shared or _text(_get(entry, "resourceClaimTemplateName"))
        found = known.get(
            ("ResourceClaim" if shared else "ResourceClaimTemplate", namespace, source)
        )
        spec = _get(found, "spec") if shared else _get(found, "spec", "spec")
        counts = tuple(map(_device_request, _list(_get(spec, "devices", "requests"))))
        claims[_text(_get(entry, "name"))] = Claim(source, bool(shared), counts if found else None)
    return claims


def _device_request(request: Value) -> tuple[str, int]:
    choices = _list(_get(request, "firstAvailable"))
    details = _get(request, "exactly") or (choices[0] if choices else request)
    return _text(_get(details, "deviceClassName")), _count(_get(details, "count"), 1)


def _get(value: Value | None, *keys: str) -> Value | None:
    """None where a key is absent or null."""
    for key in keys:
        value = _mapping(value).get(key)
    return None if value is None or value.is_null else value


def _probe(value: Value, *keys: str) -> object:
    """For objects of unknown kinds, in which any shape is allowed."""
    for key in keys:
        if not isinstance(value.content, dict) or key not in value.content:
            return None
        value = value.content[key]
    return value.content


def _mapping(value: Value | None) -> dict[str, Value]:
    if value and not isinstance(value.content, dict):
        raise value.error("expected keys and values here")
    return value.content if value and isinstance(value.content, dict) else {}


def _list(value: Value | None) -> list[Value]:
    if value and not isinstance(value.content, list):
        raise value.error("expected a list here; start each item with '- '")
    return value.content if value and isinstance(value.content, list) else []


def _text(value: Value | None) -> str:
    if value and not isinstance(value.content, str):
        raise value.error("expected a single value here")
    return str(value.content).strip() if value else ""


def _count(value: Value | None, default: int) -> int:
    text = _text(value).removesuffix(".0")
    if value and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise value.error(f"{text[:40]!r} must be a whole number, 0 or more")
    return int(text) if value else default
