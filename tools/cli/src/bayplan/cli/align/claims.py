"""Drafts a pod template's claims: one for each container, in a given number of parts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import xxhash

from bayplan.cli.align.carrying import applied_with, must_stay_a_limit, tolerate
from bayplan.cli.align.fleet import DraResource
from bayplan.cli.workloads.objects import Object
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import units
from bayplan.dra.classes import IMPLICIT_RESOURCE
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.placement.grants import CLAIMS_DRIVER, capacity_name
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY

CPU_REQUEST = "cpus"
_MEBIBYTE = 1 << 20


class LeftAloneError(Exception):
    """A pod template cannot be aligned. The message says why."""


@dataclass(frozen=True)
class Subject:
    """One pod template to align, with all that its claims depend on."""

    workload: Object
    role: tuple[str, ...]
    template: Json
    pod: Pod
    containers: Sequence[Container]
    """Those that get a claim."""
    claim_templates: Mapping[str, Json]
    """The file's, in the workload's namespace, by name."""
    resources: Mapping[str, DraResource]


@dataclass
class Draft:
    """A changed pod template, and what goes with it."""

    template: Json
    claim_templates: list[Json] = field(default_factory=list)
    moved: dict[str, dict[str, int]] = field(default_factory=dict)
    """By container, the limits that became requests of its claim."""
    notes: list[str] = field(default_factory=list)


def draft(subject: Subject, parts: Mapping[str, int]) -> Draft:
    """`parts` has, by container, over how many NUMA nodes it may spread. Raises LeftAloneError."""
    drafter = _Drafter(subject)
    for container in subject.containers:
        drafter.add_claim(container, parts.get(container.name, 1))
    for container in filter(subject.pod.ends_early, subject.pod.all_containers):
        drafter.hand_devices_on(container)
    return drafter.draft


class _Drafter:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.draft = Draft(deepcopy(subject.template))
        self._spec: Json = self.draft.template["spec"]
        written = [*(self._spec.get("initContainers") or ()), *self._spec["containers"]]
        names = (each.name for each in subject.pod.all_containers)
        self._written: dict[str, Json] = dict(zip(names, written, strict=True))
        self._claimed: list[tuple[Container, str, Json]] = []
        """Each request of the new claims, with its container and its claim's entry."""

    def add_claim(self, container: Container, parts: int) -> None:
        data = self._written[container.name]
        data["resources"] = data.get("resources") or {}
        entry = _unused(_label(f"{container.name[:50]}-aligned"), self._spec.get("resourceClaims"))
        claim = _Claim(container, parts)
        self._move_limits(container, claim)
        for use in container.resources.claims:
            if source := self._mergeable(use.name, claim):
                claim.merge(source)
                for holder, key in ((data["resources"], "claims"), (self._spec, "resourceClaims")):
                    holder[key] = [each for each in holder[key] if str(each["name"]) != use.name]
            else:
                self._note(container, f"its claim {use.name} stays apart, unaligned")
        if parts > 1:
            self._note(container, f"it is spread over up to {parts} NUMA nodes")
        if unlimited := [name for name in (CPU, MEMORY) if name not in container.resources.limits]:
            held = "the CPUs that it requests" if CPU in unlimited else "its NUMA node's memory"
            self._note(
                container, f"it has no {' or '.join(unlimited)} limit, and is held to {held}"
            )
        made = self._claim_template(container, claim.template_spec())
        self.draft.claim_templates.append(made)
        self._claimed += [(container, entry, each) for each in claim.requests]
        _add(data["resources"], "claims", {"name": entry})
        source_name = {"resourceClaimTemplateName": made["metadata"]["name"]}
        _add(self._spec, "resourceClaims", {"name": entry} | source_name)

    def hand_devices_on(self, init: Container) -> None:
        """Unaligned, it has devices that later containers reuse. Aligned, it must share theirs."""
        apps = {each.name for each in self._subject.pod.spec.containers}
        for name, wanted in _device_limits(init):
            if not (resource := self._resource(name)):
                continue
            same = [
                (container, entry, request)
                for container, entry, request in self._claimed
                if request.get("exactly", {}).get("deviceClassName") == resource.class_name
            ]
            if not same:
                continue
            self._remove_limit(init, name)
            for container, entry, request in same:
                if wanted > 0 and container.name in apps:
                    use = {"name": entry, "request": request["name"]}
                    _add(self._written[init.name]["resources"], "claims", use)
                    wanted -= request["exactly"].get("count", 1)
            if wanted > 0:
                raise LeftAloneError(
                    f"init container {init.name} needs more of {name} than later containers have"
                )

    def _move_limits(self, container: Container, claim: "_Claim") -> None:
        for name, count in _device_limits(container):
            if must_stay_a_limit(self._subject.workload, self._subject.role, name):
                self._note(container, f"its controller reads the limit on {name}, so that stays")
                continue
            if not (resource := self._resource(name)):
                self._note(
                    container, f"{name} is not a DRA resource of bayplan's, so it is not aligned"
                )
                continue
            if not resource.on_numa_nodes:
                self._note(container, f"{name} is not known to be on a NUMA node, so any will do")
            claim.add(resource, count)
            self._remove_limit(container, name)
            self.draft.moved.setdefault(container.name, {})[name] = count

    def _remove_limit(self, container: Container, name: str) -> None:
        for key in ("limits", "requests"):
            (self._written[container.name]["resources"].get(key) or {}).pop(name, None)
        if not name.startswith(IMPLICIT_RESOURCE):
            tolerate(self._spec, name)

    def _resource(self, name: str) -> DraResource | None:
        resources = self._subject.resources
        if name.startswith(IMPLICIT_RESOURCE):
            class_name = name.removeprefix(IMPLICIT_RESOURCE)
            return next((r for r in resources.values() if r.class_name == class_name), None)
        return resources.get(name)

    def _mergeable(self, entry: str, claim: "_Claim") -> Json | None:
        """The spec of a template on bayplan's devices that only one container uses, and whole."""
        pod = self._subject.pod
        uses = [u for c in pod.all_containers for u in c.resources.claims if u.name == entry]
        listed: Json = next(
            (e for e in self._spec["resourceClaims"] if str(e["name"]) == entry), {}
        )
        source = self._subject.claim_templates.get(str(listed.get("resourceClaimTemplateName")))
        if not source or len(uses) > 1 or uses[0].request:
            return None
        devices = ((source.get("spec") or {}).get("spec") or {}).get("devices") or {}
        requests = devices.get("requests") or []
        choices = [c for r in requests for c in r.get("firstAvailable") or [r.get("exactly") or {}]]
        classes = {r.class_name for r in self._subject.resources.values() if r.on_numa_nodes}
        fits = (
            all(c.get("deviceClassName") in classes and not c.get("adminAccess") for c in choices)
            and not any(each.get("distinctAttribute") for each in devices.get("constraints") or ())
            and not any(claim.has_request(str(each.get("name"))) for each in requests)
        )
        return deepcopy(source["spec"]) if requests and fits else None

    def _claim_template(self, container: Container, spec: Json) -> Json:
        """A template cannot be edited, so its name changes with what it asks for."""
        workload, metadata = self._subject.workload, applied_with(self._subject.workload)
        hooks = {k: v for k, v in metadata.get("annotations", {}).items() if k.endswith("/hook")}
        content = spec["spec"]["devices"] | spec.get("metadata", {}) | hooks
        digest = xxhash.xxh32_hexdigest(json.dumps(content, sort_keys=True).encode())[:6]
        stem = _label("-".join([workload.identity.name, *self._subject.role, container.name]))
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": f"{stem}-{digest}", **metadata},
            "spec": spec,
        }

    def _note(self, container: Container, text: str) -> None:
        self.draft.notes.append(f"container {container.name}: {text}")


class _Claim:
    """One container's claim. Each part has CPUs, memory and devices on one NUMA node.

    Nothing keeps two parts off the same NUMA node, so a larger machine still takes them together.
    """

    def __init__(self, container: Container, parts: int) -> None:
        self.requests: list[Json] = []
        self._parts: list[list[str]] = [[] for _ in range(parts)]
        self._extra: Json = {}
        self._metadata: Json = {}
        for part, amounts in enumerate(_amounts(container, parts)):
            exactly = {"deviceClassName": CLAIMS_DRIVER, "capacity": {"requests": amounts}}
            self._put(part, {"name": self._name(CPU_REQUEST, part), "exactly": exactly})

    def has_request(self, name: str) -> bool:
        return any(each["name"] == name for each in self.requests)

    def add(self, resource: DraResource, count: int) -> None:
        name = _unused(_label(resource.class_name.partition(".")[0]), self.requests)
        exactly = {"deviceClassName": resource.class_name} | ({"count": count} if count > 1 else {})
        if resource.on_numa_nodes:
            self._spread({"name": name, "exactly": exactly})
        else:
            self.requests.append({"name": name, "exactly": exactly})

    def merge(self, template_spec: Json) -> None:
        """Takes over another template's requests, with their constraints and configuration."""
        devices = template_spec["spec"]["devices"]
        names: dict[str, list[str]] = {}
        for request in devices["requests"]:
            if devices.get("constraints"):
                names[request["name"]] = [self._put(0, request)]
            else:
                names[request["name"]] = self._spread(request)
        for key in ("constraints", "config"):
            for each in devices.get(key) or ():
                meant = [n for old in each.get("requests") or names for n in names.get(old, [old])]
                _add(self._extra, key, each | {"requests": meant})
        for key in ("labels", "annotations"):
            if entries := (template_spec.get("metadata") or {}).get(key):
                self._metadata[key] = self._metadata.get(key, {}) | entries

    def template_spec(self) -> Json:
        devices = {"requests": self.requests, **deepcopy(self._extra)}
        for names in (each for each in self._parts if len(each) > 1):
            only = {"requests": names} if len(names) < len(self.requests) else {}
            _add(devices, "constraints", only | {"matchAttribute": NUMA_NODE_ATTRIBUTE})
        metadata = {"metadata": self._metadata} if self._metadata else {}
        return metadata | {"spec": {"devices": devices}}

    def _spread(self, request: Json) -> list[str]:
        count = request.get("exactly", {}).get("count", 1)
        if len(self._parts) == 1 or not isinstance(count, int) or count < 2:
            return [self._put(0, request)]
        names = []
        for part, share in enumerate(filter(None, _evenly(count, len(self._parts)))):
            exactly = request["exactly"] | {"count": share}
            names += [
                self._put(part, {"name": self._name(request["name"], part), "exactly": exactly})
            ]
        return names

    def _name(self, stem: str, part: int) -> str:
        return _unused(f"{stem[:58]}-{part + 1}", self.requests) if len(self._parts) > 1 else stem

    def _put(self, part: int, request: Json) -> str:
        self.requests.append(request)
        self._parts[part].append(request["name"])
        return str(request["name"])


def _amounts(container: Container, parts: int) -> list[dict[str, str]]:
    """Each part's CPUs and memory. Memory goes by the limit, since no other node can make it up."""
    asked = container.resources.requests | container.resources.limits
    found = [{CPU: str(count)} for count in _evenly(units(asked[CPU]), parts)]
    for name, size in sorted(asked.items()):
        if not (name == MEMORY or name.startswith(HUGE_PAGES)) or not units(size):
            continue
        page = _MEBIBYTE if name == MEMORY else units(name.removeprefix(HUGE_PAGES))
        for amounts, pages in zip(found, _evenly(-(-units(size) // page), parts), strict=True):
            if pages:
                amounts[capacity_name(name)] = str(size) if parts == 1 else _exactly(pages * page)
    return found


def _evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _exactly(size: int) -> str:
    suffixes = (("Gi", 30), ("Mi", 20), ("Ki", 10), ("", 0))
    return next(f"{size >> bits}{suffix}" for suffix, bits in suffixes if not size % (1 << bits))


def _device_limits(container: Container) -> Iterator[tuple[str, int]]:
    for name, size in container.resources.requested.items():
        if "/" in name and units(size):
            yield name, units(size)


def _add(holder: Json, key: str, item: Json) -> None:
    holder[key] = [*(holder.get(key) or ()), item]


def _label(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:58].strip("-")


def _unused(name: str, entries: list[Json] | None) -> str:
    taken = {each.get("name") for each in entries or ()}
    names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    return next(each for each in names if each not in taken)
