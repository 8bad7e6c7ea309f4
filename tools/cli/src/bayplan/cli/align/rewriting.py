"""Aligns the workloads of one file, and names each that it leaves alone."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

from msgspec import structs

from bayplan.cli.align import choosing
from bayplan.cli.align.carrying import tell_ray
from bayplan.cli.align.claims import Draft, LeftAloneError, Subject
from bayplan.cli.align.fleet import Fleet, TrialNode, with_pods
from bayplan.cli.align.objections import against_container, against_template, against_workload
from bayplan.cli.align.patching import Inserted, data_of, patch_yaml
from bayplan.cli.align.scaling import BEARING_KINDS, against_quotas, scale_of
from bayplan.cli.workloads.manifests import read_pod
from bayplan.cli.workloads.objects import Identity, Object, Warn, objects_in
from bayplan.cli.workloads.templates import Template, workloads_in
from bayplan.cli.workloads.values import from_json, get
from bayplan.common.documents import decode_text, json_documents, parse_values
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import millis
from bayplan.scheduling import NewPod

TEMPLATE_KIND = "ResourceClaimTemplate"
_NOT_FOR_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
"""JSON allows these raw, but kubectl and `align` itself read JSON as YAML."""


def align(
    content: bytes, file: str, find_fleet: Callable[[], Fleet], kinds: Collection[str], warn: Warn
) -> str:
    """The file with its workloads aligned. `find_fleet` is called only if one could be."""
    documents = parse_values(content, file, on_repeated_key=warn)
    text, objects = decode_text(content, file), objects_in(documents)
    as_json = json_documents(text)
    old = [json.loads(text[start:end]) for start, end in as_json] or [*map(data_of, documents)]
    new = deepcopy(old)
    made = _Aligner(objects, new, find_fleet, warn).align(kinds)
    # A pod that comes before its template is refused at first, with an Event that lingers.
    for workload, claim_templates in reversed(made):
        *around, index = workload.location
        _at(new, around)[index:index] = map(Inserted, claim_templates)
    if new == old:
        warn(f"{file}: nothing changed")
        aligned = text
    elif as_json:
        aligned = "".join(json.dumps(each, indent=2, ensure_ascii=False) + "\n" for each in new)
        aligned = _NOT_FOR_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", aligned)
    else:
        aligned = patch_yaml(text.removesuffix("\n") + "\n", old, new)
        _check(aligned, new, file)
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


class _Aligner:
    def __init__(
        self, objects: list[Object], data: list[Any], find_fleet: Callable[[], Fleet], warn: Warn
    ) -> None:
        """`data` is that of each document. It is changed in place."""
        self._objects, self._data, self._warn = objects, data, warn
        self._fleet = cache(find_fleet)
        self._known = {each.identity: each.value for each in objects}
        self._others = [each for each in objects if each.kind in BEARING_KINDS]
        self._claim_templates = [each for each in objects if each.kind == TEMPLATE_KIND]
        self._made: set[Identity] = set()
        self._earlier: list[tuple[NewPod, int | None]] = []
        """The pods of earlier workloads, with their number, that `_shared` does not have yet."""
        self._shared: Sequence[TrialNode] = ()

    def align(self, kinds: Collection[str]) -> list[tuple[Object, list[Json]]]:
        """Changes the pod templates, and gives the claim templates that each workload needs."""
        made = []
        for workload in workloads_in(self._objects):
            found = workload.object
            if why := against_workload(workload, self._others, kinds):
                self._warn(f"{found.value.place}: {found} is left alone: {why}")
            else:
                made.append((found, [c for t in workload.templates for c in self._one(found, t)]))
        if self._made and self._fleet().nodes is None:
            self._warn(
                "no machine is known, so check that each container fits on one NUMA node; or let "
                "align read the cluster, or a capture with --sysroot"
            )
        return made

    def _one(self, workload: Object, template: Template) -> list[Json]:
        name = f"{template.value.place}: {workload}"
        name += f" ({' '.join(template.role)})" * bool(template.role)
        try:
            subject, chosen = self._choose(workload, template)
        except LeftAloneError as error:
            self._warn(f"{name} is left alone: {error}")
            return []
        for note in chosen.notes + _notes_on_applying(workload):
            self._warn(f"{name}: {note}")
        _at(self._data, template.location).update(chosen.template)
        if workload.group == "ray.io" and template.location[-1] == "template":
            moved = chosen.moved.get(subject.pod.spec.containers[0].name, {})
            tell_ray(_at(self._data, template.location[:-1]), moved)
        new = []
        for each in chosen.claim_templates:
            identity = _identity(workload, each)
            new += [each] * (identity not in self._known and identity not in self._made)
            self._made.add(identity)
        return new

    def _choose(self, workload: Object, template: Template) -> tuple[Subject, Draft]:
        if why := against_template(workload, template.value):
            raise LeftAloneError(why)
        original = read_pod(workload, template.value, self._known)
        scale = scale_of(workload, template, self._others)
        self._earlier.append((original, scale.replicas))
        lasting = _lasting_containers(original.pod)
        reasons = {each.name: against_container(each, original) for each in lasting}
        told = {name: f"container {name}: {why}" for name, why in reasons.items() if why}
        if len(told) == len(lasting):
            raise LeftAloneError("; ".join(told.values()))
        if not self._fleet().offers_cpus:
            raise LeftAloneError("no node offers its CPUs to claims; set placement.mode: claims")
        subject = Subject(
            workload,
            template.role,
            _at(self._data, template.location),
            original.pod,
            [each for each in lasting if each.name not in told],
            {
                each.identity.name: _at(self._data, each.location)
                for each in self._claim_templates
                if each.identity.namespace == workload.identity.namespace
            },
            self._fleet().resources,
        )

        def as_pod(draft: Draft) -> NewPod:
            made = {_identity(workload, t): from_json(t, "align") for t in draft.claim_templates}
            changed = from_json(draft.template, template.value.file)
            return read_pod(workload, changed, self._known | made)

        if (nodes := self._fleet().nodes) is None:
            chosen = choosing.without_machines(subject, as_pod)
        else:
            self._shared = self._shared or nodes
            while len(self._earlier) > 1:
                self._shared = with_pods(self._shared, *self._earlier.pop(0))
            chosen = choosing.on_nodes(subject, as_pod, scale, nodes, self._shared)
        if why := against_quotas(workload, scale, chosen.claim_templates, self._others):
            raise LeftAloneError(why)
        self._earlier[-1] = as_pod(chosen), scale.replicas
        # A small helper, such as one that ships logs, is meant to share its CPUs.
        chosen.notes += [
            f"container {each.name} is left alone: {reasons[each.name]}"
            for each in lasting
            if each.name in told and _seems_to_matter(each)
        ]
        return subject, chosen


def _lasting_containers(pod: Pod) -> list[Container]:
    """A pod's only container may use all that the pod asks for."""
    lasting = list(pod.lasting_containers)
    if len(lasting) > 1 or not (whole := pod.spec.resources):
        return lasting
    own = lasting[0].resources
    requests = whole.requested | own.requested
    merged = structs.replace(own, requests=requests, limits=whole.limits | own.limits)
    return [structs.replace(lasting[0], resources=merged)]


def _seems_to_matter(container: Container) -> bool:
    asked = container.resources.requested
    has_devices = container.resources.claims or any("/" in name for name in asked)
    return bool(has_devices) or millis(asked.get("cpu", 0)) >= 1000


def _notes_on_applying(workload: Object) -> list[str]:
    metadata = get(workload.value, "metadata")
    if workload.kind in ("Pod", "Job") and get(metadata, "uid"):
        return ["it exists already, and its claims cannot be changed; delete it and create it anew"]
    if get(metadata, "generateName") and not get(metadata, "name"):
        return [
            "on a second `kubectl create`, its claim template exists already, which is harmless"
        ]
    return []


def _identity(workload: Object, claim_template: Json) -> Identity:
    return Identity(TEMPLATE_KIND, workload.identity.namespace, claim_template["metadata"]["name"])


def _at(data: Any, location: Sequence[str | int]) -> Any:
    for step in location:
        data = data[step]
    return data
