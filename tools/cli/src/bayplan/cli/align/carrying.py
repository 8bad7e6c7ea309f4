"""Keeps what depended on a limit that `align` removes, or on how the workload is applied."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.values import get, mapping, text
from bayplan.common.kube.client import Json

_RAY_GPU = re.compile(r"gpu$|/mig-")
_RAY_OTHERS = ("aws.amazon.com/neuroncore", "google.com/tpu")
_TOOLS = (
    *("helm.sh/", "meta.helm.sh/", "argocd.argoproj.io/hook", "argocd.argoproj.io/sync-"),
    *("kustomize.toolkit.fluxcd.io/", "kapp.k14s.io/change-group", "config.kubernetes.io/local"),
)
_ORDERS = {"helm.sh/": "helm.sh/hook-weight", "argocd.": "argocd.argoproj.io/sync-wave"}
"""For each tool, the annotation by which it applies lower numbers first."""


def must_stay_a_limit(workload: Object, role: Sequence[str], resource: str) -> bool:
    """An MPIJob's operator hides the GPUs from a launcher that has none in its limits."""
    is_launcher = workload.kind == "MPIJob" and "launcher" in role
    return is_launcher or (workload.group == "ray.io" and resource in _RAY_OTHERS)


def tolerate(spec: Json, resource: str) -> None:
    """Managed clusters taint GPU nodes, and admit to them only pods with the resource's limit."""
    tolerations = spec.get("tolerations") or []
    for each in tolerations:
        is_about = each.get("key") in (resource, None, "")
        admits = each.get("effect") in ("NoSchedule", None, "")
        if is_about and admits and each.get("operator") == "Exists":
            return
    toleration = {"key": resource, "operator": "Exists", "effect": "NoSchedule"}
    spec["tolerations"] = [*tolerations, toleration]


def tell_ray(group: Json, moved: Mapping[str, int]) -> None:
    """Ray's operator and autoscaler learn of GPUs from the first container's limits."""
    declared = (group.get("resources") or {}).keys()
    if any(_RAY_GPU.search(name.lower()) for name in declared):
        return
    for count in (count for name, count in moved.items() if _RAY_GPU.search(name)):
        group["rayStartParams"] = {"num-gpus": str(count)} | (group.get("rayStartParams") or {})


def applied_with(workload: Object) -> dict[str, Any]:
    """Metadata with which a claim template is applied whenever the workload is, and before it."""
    metadata = get(workload.value, "metadata")
    labels, annotations = (
        {key: text(get(value)) for key, value in mapping(get(metadata, part)).items()}
        for part in ("labels", "annotations")
    )
    # A hook that is deleted once it has succeeded would be gone before the pods start.
    annotations = {
        key: value
        for key, value in annotations.items()
        if key.startswith(_TOOLS) and not key.endswith("hook-delete-policy")
    }
    for tool, order in _ORDERS.items():
        if any(key.startswith(tool) and key.endswith(("/hook", "-wave")) for key in annotations):
            own = annotations.get(order) or annotations.get(_ORDERS["helm.sh/"], "0")
            annotations[order] = str(int(own) - 1 if re.fullmatch(r"[-+]?[0-9]{1,9}", own) else -1)
    found = {
        "namespace": text(get(metadata, "namespace")),
        "labels": labels,
        "annotations": annotations,
    }
    return {key: value for key, value in found.items() if value}
