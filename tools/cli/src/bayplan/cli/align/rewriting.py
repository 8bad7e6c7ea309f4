"""Rewrites workloads so that the scheduler puts their CPUs, memory and devices on one NUMA node.

Each container that kubelet's rule would pin gets a ResourceClaimTemplate of its own. The template
asks for the container's CPUs and memory from cpus.bayplan.dev, and for its DRA devices.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import xxhash
from msgspec import structs

from bayplan.cli.align.patching import data_of, patch_yaml
from bayplan.cli.workloads.manifests import Manifest, read_manifest
from bayplan.cli.workloads.objects import Identity, Object, Warn, objects_in
from bayplan.cli.workloads.templates import Template, workloads_in
from bayplan.common.documents import decode_text, json_documents, parse_values
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Container, Resources
from bayplan.common.quantity import millis, units
from bayplan.dra.classes import IMPLICIT_RESOURCE
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.node.claims import claims_by_entry
from bayplan.placement.grants import CLAIMS_DRIVER, capacity_name
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY

CPU_REQUEST = "cpus"


class DraResource(NamedTuple):
    """One of bayplan's resources that is offered through DRA."""

    class_name: str
    on_numa_nodes: bool
    """A device that is on none cannot match, so it is claimed without the constraint."""


FindResources = Callable[[], Mapping[str, DraResource]]


def align(content: bytes, file: str, find_resources: FindResources, warn: Warn) -> str:
    """The file with its workloads aligned. `find_resources` is called only if one has devices."""
    documents = parse_values(content, file, on_repeated_key=warn)
    text, objects = decode_text(content, file), objects_in(documents)
    as_json = json_documents(text)
    old = [json.loads(text[start:end]) for start, end in as_json] or [*map(data_of, documents)]
    old = [each for each in old if each is not None]
    new, added = deepcopy(old), [list[Json]() for _ in old]
    aligner = _Aligner(objects, new, find_resources, warn)
    for workload, templates in ((w.object, w.templates) for w in workloads_in(objects)):
        made = [each for template in templates for each in aligner.align(workload, template)]
        *around, last = workload.location
        (_at(new, around) if around else added[int(last)]).extend(made)
    everything = [each for data, more in zip(new, added, strict=True) for each in (data, *more)]
    if new == old:
        warn(f"{file}: nothing changed; no container there has whole CPUs that it could claim")
        aligned = text
    elif as_json:
        aligned = "".join(json.dumps(d, indent=2, ensure_ascii=False) + "\n" for d in everything)
    else:
        aligned = patch_yaml(text.removesuffix("\n") + "\n", old, new, added)
        _check(aligned, everything, file)
    return aligned.replace("\n", "\r\n") if b"\r\n" in content else aligned


def _check(aligned: str, expected: list[Any], file: str) -> None:
    """Reads the result back, so that an unusual layout can never change a workload unseen."""
    try:
        values = parse_values(aligned.encode(), file, on_repeated_key=lambda message: None)
    except ConfigError:
        values = []
    if [value.data() for value in values] != expected:
        raise ConfigError(
            f"{file}: cannot add the claims without changing something else; "
            "write the containers' resources out in full, without anchors"
        )


@dataclass
class _Aligner:
    objects: list[Object]
    data: list[Any]
    """Of each document. It is changed in place."""
    find_resources: FindResources
    warn: Warn

    @cached_property
    def _resources(self) -> Mapping[str, DraResource]:
        return self.find_resources()

    @cached_property
    def _known(self) -> dict[Identity, Object]:
        return {each.identity: each for each in self.objects}

    def align(self, workload: Object, template: Template) -> list[Json]:
        """Changes one pod template, and gives the claim templates that it now needs."""
        known = {identity: each.value for identity, each in self._known.items()}
        manifest = read_manifest(workload, template.value, known)
        pod, spec = manifest.pod, _at(self.data, template.location)["spec"]
        written = [*(spec.get("initContainers") or ()), *spec["containers"]]
        pairs = list(zip((*pod.spec.init_containers, *pod.spec.containers), written, strict=True))
        init = [(c, w) for c, w in pairs[: len(pod.spec.init_containers)] if not c.restart_policy]
        lasting = [pair for pair in pairs if pair not in init]
        if pod.spec.resources and not any(CPU in c.resources.requested for c, _ in lasting):
            if len(lasting) == 1:
                lasting = [(_with_pod_resources(c, pod.spec.resources), w) for c, w in lasting]
            elif CPU in pod.spec.resources.requested:
                self.warn(f"{template.value.place}: say in its containers which has the pod's CPUs")
        made = []
        for container, data in lasting:
            subject = f"{template.value.place}: container {container.name}"
            if not self._is_to_align(manifest, container, subject):
                continue
            data["resources"] = data.get("resources") or {}
            entry = _unused(_label(f"{container.name[:50]}-aligned"), spec.get("resourceClaims"))
            devices = self._claim_for(manifest, container, data, spec, subject)
            for other, other_data in init:
                self._share_devices(other, other_data, entry, devices["requests"])
            claim_template = _claim_template(workload, [*template.role, container.name], devices)
            name = claim_template["metadata"]["name"]
            _add(data["resources"], "claims", {"name": entry})
            _add(spec, "resourceClaims", {"name": entry, "resourceClaimTemplateName": name})
            identity = Identity(claim_template["kind"], workload.identity.namespace, name)
            if identity not in self._known:
                self._known[identity] = workload
                made.append(claim_template)
        return made

    def _is_to_align(self, manifest: Manifest, container: Container, subject: str) -> bool:
        claims = [
            c for use in container.resources.claims if (c := manifest.new_pod.claims.get(use.name))
        ]
        choices = (c for claim in claims for each in claim.requests for c in each)
        cpu = millis(container.resources.requested.get(CPU, 0))
        is_fixed = cpu == millis(container.resources.limits.get(CPU, 0))
        if (
            not cpu
            or cpu % 1000
            or not is_fixed
            or any(c.device_class_name == CLAIMS_DRIVER for c in choices)
        ):
            return False
        if (qos := manifest.pod.qos_class) != "Guaranteed":
            self.warn(f"{subject} is left alone: its pod is {qos}, not Guaranteed")
            return False
        used = {use.name for use in container.resources.claims}
        if absent := [
            each.resource_claim_name or each.resource_claim_template_name
            for each in manifest.pod.spec.resource_claims
            if each.name in used and not manifest.new_pod.claims[each.name]
        ]:
            self.warn(f"{subject} is left alone: {absent[0]} is not in the file, and may have CPUs")
            return False
        return True

    def _claim_for(
        self, manifest: Manifest, container: Container, data: Json, spec: Json, subject: str
    ) -> Json:
        """The `devices` of the container's claim. What goes there is taken out of `data`."""
        asked = container.resources.requested
        amounts = {CPU: str(units(asked[CPU]))} | {
            capacity_name(name): str(size)
            for name, size in asked.items()
            if (name == MEMORY or name.startswith(HUGE_PAGES)) and units(size)
        }
        cpus = {"deviceClassName": CLAIMS_DRIVER, "capacity": {"requests": amounts}}
        devices: Json = {"requests": [{"name": CPU_REQUEST, "exactly": cpus}]}
        anywhere = set()
        for name, size in asked.items():
            if "/" not in name or not (count := units(size)):
                continue
            if not (resource := self._resource(name)):
                self.warn(
                    f"{subject}: {name} is not known as a DRA resource of bayplan's, "
                    "so it stays in the limits, unaligned"
                )
                continue
            request = _unused(_label(resource.class_name.partition(".")[0]), devices["requests"])
            exactly = {"deviceClassName": resource.class_name} | (
                {"count": count} if count > 1 else {}
            )
            devices["requests"].append({"name": request, "exactly": exactly})
            if not resource.on_numa_nodes:
                self.warn(f"{subject}: {name} is not known to be on a NUMA node, so any will do")
                anywhere.add(request)
            _remove_resource(data, name)
        for use in container.resources.claims:
            if not self._merge_claim(manifest, use.name, devices, data, spec):
                self.warn(f"{subject}: its claim {use.name} stays apart, unaligned")
        matched = [each["name"] for each in devices["requests"] if each["name"] not in anywhere]
        if len(matched) > 1:
            constraint = {"requests": matched} if anywhere else {}
            _add(devices, "constraints", constraint | {"matchAttribute": NUMA_NODE_ATTRIBUTE})
        return devices

    def _resource(self, name: str) -> DraResource | None:
        if name.startswith(IMPLICIT_RESOURCE):
            class_name = name.removeprefix(IMPLICIT_RESOURCE)
            return next((r for r in self._resources.values() if r.class_name == class_name), None)
        return self._resources.get(name)

    def _merge_claim(
        self, manifest: Manifest, entry: str, devices: Json, data: Json, spec: Json
    ) -> bool:
        """Moves in the requests of a template that only this container uses, if bayplan's."""
        claim = manifest.new_pod.claims.get(entry)
        uses = [
            u for c in manifest.pod.all_containers for u in c.resources.claims if u.name == entry
        ]
        shared = entry in claims_by_entry(manifest.pod)
        if not claim or shared or not claim.requests or len(uses) > 1 or uses[0].request:
            return False
        classes = {r.class_name for r in self._resources.values() if r.on_numa_nodes}
        choices = [choice for each in claim.requests for choice in each]
        identity = Identity(
            "ResourceClaimTemplate", manifest.pod.metadata.namespace, claim.metadata.name
        )
        source = _at(self.data, self._known[identity].location)
        theirs = deepcopy(source["spec"]["spec"]["devices"])
        if (
            any(choice.device_class_name not in classes for choice in choices)
            or any(each.distinct_attribute for each in claim.spec.devices.constraints)
            or any(
                each["name"] == r["name"]
                for r in theirs["requests"]
                for each in devices["requests"]
            )
            or any(not {"exactly", "firstAvailable"} & each.keys() for each in theirs["requests"])
        ):
            return False
        devices["requests"] += theirs["requests"]
        for key in ("constraints", "config"):
            for each in theirs.get(key) or ():
                _add(devices, key, each | {"requests": each.get("requests") or [*claim.requests]})
        for holder, key in ((data["resources"], "claims"), (spec, "resourceClaims")):
            holder[key] = [each for each in holder[key] if str(each["name"]) != entry]
        return True

    def _share_devices(self, init: Container, data: Json, entry: str, requests: list[Json]) -> None:
        """Kubelet hands an init container's devices on, so it uses the same ones by claim."""
        for name, size in init.resources.requested.items():
            is_there = any(name in (data["resources"].get(k) or ()) for k in ("limits", "requests"))
            if "/" not in name or not is_there or not (resource := self._resource(name)):
                continue
            for request in requests:
                exactly = request.get("exactly", {})
                same = exactly.get("deviceClassName") == resource.class_name
                if same and 0 < units(size) <= exactly.get("count", 1):
                    _remove_resource(data, name)
                    _add(data["resources"], "claims", {"name": entry, "request": request["name"]})
                    break


def _with_pod_resources(container: Container, whole: Resources) -> Container:
    """A pod's only container may use all that the pod asks for."""
    own = container.resources
    merged = structs.replace(
        own, requests={**whole.requests, **own.requests}, limits={**whole.limits, **own.limits}
    )
    return structs.replace(container, resources=merged)


def _claim_template(workload: Object, parts: list[str], devices: Json) -> Json:
    """A template cannot be edited, so its name changes with what it asks for."""
    digest = xxhash.xxh32_hexdigest(json.dumps(devices, sort_keys=True).encode())[:6]
    metadata = {"name": f"{_label('-'.join([workload.identity.name, *parts]))}-{digest}"}
    if "namespace" in (workload.value.data().get("metadata") or {}):
        metadata["namespace"] = workload.identity.namespace
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata,
        "spec": {"spec": {"devices": devices}},
    }


def _at(data: Any, location: Sequence[str | int]) -> Any:
    for step in location:
        data = data[step]
    return data


def _add(holder: Json, key: str, item: Json) -> None:
    holder[key] = [*(holder.get(key) or ()), item]


def _remove_resource(container: Json, name: str) -> None:
    for key in ("limits", "requests"):
        (container["resources"].get(key) or {}).pop(name, None)


def _label(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:58].strip("-")


def _unused(name: str, entries: list[Json] | None) -> str:
    taken = {each.get("name") for each in entries or ()}
    names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    return next(each for each in names if each not in taken)
