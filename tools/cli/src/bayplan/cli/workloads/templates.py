"""Sorts objects into those that start pods and those that do not, and finds the pod templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from bayplan.cli.workloads import kinds
from bayplan.cli.workloads.objects import Identity, Location, Object
from bayplan.cli.workloads.values import check_spelling, count, get, probe, text
from bayplan.common.documents import Value


@dataclass(frozen=True)
class Template:
    """A Pod, or a workload's template of one."""

    value: Value
    location: Location
    count: int = 1
    """How many pods of it could run at once."""
    role: tuple[str, ...] = ()
    """Tells it from the workload's other templates: master, worker."""


class Omission(StrEnum):
    """Why an object gives no templates. The text says so of one object."""

    UNCOUNTABLE = "its pods cannot be counted"
    FINISHED = "it has finished"
    OWNED = "it is counted with its controller"
    BLUEPRINT = "it starts no pods itself"
    NO_SIGN = "nothing in it tells of pods"


@dataclass(frozen=True)
class Workload:
    """An object that starts pods, or might: with its templates, or with the reason for none."""

    object: Object
    templates: Sequence[Template] = ()
    omission: Omission | None = None


def workloads_in(objects: Sequence[Object]) -> list[Workload]:
    """Every object, but for those of Kubernetes' own kinds that start no pods.

    The output of `kubectl get all` lists a Deployment, its ReplicaSet and its Pods, and only the
    first of those counts.
    """
    found = [workload for each in objects if (workload := _workload(each))]
    by_identity = {each.identity: each for each in objects}
    controllers = {w.object.identity for w in found if w.templates and w.object.kind != "Pod"}

    def sorted_out(workload: Workload) -> Workload:
        if workload.templates or workload.omission is Omission.UNCOUNTABLE:
            if _has_finished(workload.object):
                return Workload(workload.object, omission=Omission.FINISHED)
            if not controllers.isdisjoint(_owners(workload.object, by_identity)):
                return Workload(workload.object, omission=Omission.OWNED)
        return workload

    return list(map(sorted_out, found))


def _workload(found: Object) -> Workload | None:
    if kinds.hides_its_pods(found):
        return Workload(found, omission=Omission.UNCOUNTABLE)
    if not kinds.is_blueprint(found) and (templates := list(_templates(found))):
        return Workload(found, templates)
    if kinds.is_kubernetes_own(found):
        return None
    if kinds.is_blueprint(found):
        return Workload(found, omission=Omission.BLUEPRINT)
    may_start = kinds.is_known_workload(found) or kinds.has_signs_of_pods(get(found.value, "spec"))
    return Workload(found, omission=Omission.UNCOUNTABLE if may_start else Omission.NO_SIGN)


def _has_finished(workload: Object) -> bool:
    if workload.kind == "Pod":
        return probe(workload.value, "status", "phase") in ("Succeeded", "Failed")
    conditions = probe(workload.value, "status", "conditions")
    return workload.kind.endswith(("Job", "JobSet")) and any(
        probe(each, "status") == "True"
        and probe(each, "type") in ("Complete", "Completed", "Succeeded", "Failed")
        for each in (conditions if isinstance(conditions, list) else ())
    )


def _owners(child: Object, known: dict[Identity, Object]) -> set[Identity]:
    """Its controller, that one's controller and so on, as far as the files show."""
    owners: set[Identity] = set()
    current: Object | None = known[child.identity]
    while current and (owner := current.controller):
        if owner.kind == "ReplicaSet" and owner not in known:
            # `kubectl get deployments,pods` leaves it out, but it is named after its Deployment.
            suffix = "-" + text(get(current.value, "metadata", "labels", "pod-template-hash"))
            owner = Identity("Deployment", owner.namespace, owner.name.removesuffix(suffix))
        if owner in owners or owner == child.identity:
            break
        owners.add(owner)
        current = known.get(owner)
    return owners


def _templates(workload: Object) -> Iterator[Template]:
    value, kind, location = workload.value, workload.kind, workload.location
    built_in = workload.group in kinds.BUILT_IN_GROUPS
    right = next((k for k in kinds.BUILT_IN if built_in and k.lower() == kind.lower()), None)
    if right not in (None, kind):
        raise value.error(f"the kind {kind} is spelled {right}")
    if right == "Pod":
        yield Template(value, location)
    elif right:
        keys = ("spec", "jobTemplate", "spec") if kind == "CronJob" else ("spec",)
        spec = get(value, *keys)
        check_spelling(spec, "replicas", "parallelism", "completions", "template")
        if not (template := get(spec, "template")):
            raise value.error(f"this {kind} has no pod template")
        yield Template(template, (*location, *keys, "template"), _copies(spec))
    elif isinstance(probe(value, "spec", "containers"), list) and not workload.group:
        raise value.error(f"this {kind} has containers as a Pod does; is its kind misspelled?")
    elif spec := get(value, "spec"):
        found = list(_search(Template(spec, (*location, "spec"))))
        if found and built_in and get(value, "apiVersion"):
            raise value.error(f"Kubernetes has no kind {kind}; is it misspelled?")
        yield from found if len(found) > 1 else (replace(each, role=()) for each in found)


def _search(place: Template) -> Iterator[Template]:
    """The templates in a custom kind. Each count on the way down to one multiplies it."""
    value = place.value
    if isinstance(probe(value, "spec", "containers"), list):
        yield place
    elif isinstance(value.content, list):
        for index, item in enumerate(value.content):
            name = probe(item, "name") or probe(item, "groupName")
            role = (*place.role[:-1], name if isinstance(name, str) else str(index))
            yield from _search(Template(item, (*place.location, index), place.count, role))
    elif isinstance(value.content, dict):
        for key, item in value.content.items():
            word = key.lower().removesuffix("spec").removesuffix("template").removesuffix("group")
            silent = word in ("", "pod", "job", "leaderworker") or word.endswith("replicaspecs")
            role = place.role if silent else (*place.role, word)
            for found in _search(Template(item, (*place.location, key), place.count, role)):
                yield replace(found, count=found.count * _copies_of(key, value))


def _copies_of(key: str, parent: Value) -> int:
    """How many times the mapping `parent` repeats what it has under `key`."""
    if key == "workerTemplate":  # A LeaderWorkerSet's size includes its leader.
        return max(count(get(parent, "size"), 1) - bool(get(parent, "leaderTemplate")), 0)
    # Ray raises a group to its minimum, and Elastic's kinds say `count` beside a podTemplate.
    least = count(get(parent, "minReplicas"), 0) if probe(parent, "groupName") else 0
    nodes = count(get(parent, "count"), 1) if key == "podTemplate" else 1
    return max(_copies(parent), least) * nodes * count(get(parent, "numOfHosts"), 1)


def _copies(spec: Value | None) -> int:
    at_once = count(get(spec, "parallelism"), 1)
    return count(get(spec, "replicas"), 1) * min(at_once, count(get(spec, "completions"), at_once))
