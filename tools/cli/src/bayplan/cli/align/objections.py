"""What rules a workload or a container out, whichever machines there are."""

import re
from collections.abc import Iterable, Sequence

from bayplan.cli.workloads.kinds import copies_its_templates
from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.templates import Omission, Workload
from bayplan.cli.workloads.values import get, probe, text
from bayplan.common.documents import Value
from bayplan.common.kube.objects import Container
from bayplan.common.quantity import millis, units
from bayplan.dra.claims import ResourceClaim
from bayplan.placement.request import CPU, MEMORY
from bayplan.scheduling import NewPod

_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_CPU_WORD = re.compile(r"(^|[./-])cpus?($|[./-])")
"""In the name of a class or a capacity: cpus.bayplan.dev, dra.cpu, dra.cpu/cpu."""


def against_workload(workload: Workload, others: Sequence[Object], kinds: Iterable[str]) -> str:
    """Empty if there is nothing. `kinds` are those that the user vouches for."""
    found = workload.object
    if workload.omission is Omission.UNCOUNTABLE:
        return "it has no pod template that could take a claim"
    if workload.omission:
        return workload.omission
    if not (copies_its_templates(found) or found.kind in kinds):
        advice = f"if it does, pass --kind {found.kind}"
        return f"its controller is not known to pass claims on to its pods; {advice}"
    if owner := found.controller:
        return f"it belongs to {owner.kind} {owner.name}; align that"
    if resizer := next((each for each in others if _resizes(each, found)), None):
        return f"{resizer} changes its requests, and a claim would not follow"
    return ""


def _resizes(autoscaler: Object, workload: Object) -> bool:
    kind, namespace, name = workload.identity
    target = [probe(autoscaler.value, "spec", "targetRef", key) for key in ("kind", "name")]
    return (
        autoscaler.identity[:2] == ("VerticalPodAutoscaler", namespace)
        and target == [kind, name]
        and probe(autoscaler.value, "spec", "updatePolicy", "updateMode") != "Off"
    )


def against_template(workload: Object, template: Value) -> str:
    if any(probe(each, "metadata", "labels", _QUEUE_LABEL) for each in (workload.value, template)):
        return "Kueue admits it, and has no quota for claims on CPUs"
    if text(get(template, "spec", "nodeName")):
        return "its nodeName bypasses the scheduler, which allocates claims; use a nodeSelector"
    if (scheduler := text(get(template, "spec", "schedulerName"))) not in ("", "default-scheduler"):
        return f"its scheduler, {scheduler}, is not known to allocate shares of a NUMA node"
    if text(get(template, "spec", "os", "name")) == "windows":
        return "it runs on Windows"
    return ""


def against_container(container: Container, new: NewPod) -> str:
    """Says what to change, where something can be."""
    asked, limits = container.resources.requested, container.resources.limits
    for use in container.resources.claims:
        if not (claim := new.claims.get(use.name)):
            return f"its claim {use.name} is not in the file, and may have CPUs"
        if _has_cpus(claim):
            return f"it has its CPUs from the claim {use.name} already"
    cpu, most = millis(asked.get(CPU, 0)), millis(limits.get(CPU, 0))
    if not cpu and new.pod.spec.resources and CPU in new.pod.spec.resources.requested:
        return "say in its containers which has the pod's CPUs"
    if not cpu or cpu % 1000:
        return "it requests no whole number of CPUs; request one, with an equal limit or none"
    if most > cpu:
        return (
            f"it may use {most / 1000:g} CPUs and would be held to its request of {cpu // 1000}; "
            "make the two equal"
        )
    if not units(asked.get(MEMORY, 0)):
        return "it would be held to one NUMA node's memory; say how much it needs"
    return ""


def _has_cpus(claim: ResourceClaim) -> bool:
    names = (n for each in claim.choices for n in (each.device_class_name, *each.capacity.requests))
    return any(map(_CPU_WORD.search, names))
