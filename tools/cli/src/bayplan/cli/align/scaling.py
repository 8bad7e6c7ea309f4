"""How many pods of a workload must have room, as it and the objects beside it say."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.templates import Template
from bayplan.cli.workloads.values import count, get, mapping, probe, quantity, text
from bayplan.common.kube.client import Json
from bayplan.common.quantity import units
from bayplan.placement.grants import CLAIMS_DRIVER

_SCALERS = {
    "HorizontalPodAutoscaler": ("maxReplicas", 1),
    "ScaledObject": ("maxReplicaCount", 100),
}
"""By kind, the key that says how far it scales a workload, and its default."""
BEARING_KINDS = (*_SCALERS, "ResourceQuota", "VerticalPodAutoscaler")
"""The kinds that start no pods, and bear on whether a workload can be aligned."""

_CLAIMS_QUOTA = "count/resourceclaims.resource.k8s.io"
_CPUS_QUOTA = f"{CLAIMS_DRIVER}.deviceclass.resource.k8s.io/devices"


@dataclass(frozen=True)
class Scale:
    """Says how many pods of one template run at once."""

    replicas: int | None
    """The most that it is scaled to. None for one on each node."""
    surges: bool = False
    """An update stops no old pod until a new one is ready."""


def scale_of(workload: Object, template: Template, others: Sequence[Object]) -> Scale:
    if workload.kind == "DaemonSet":
        return Scale(None)
    replicas = max([template.count, *_autoscaled(workload, others)])
    return Scale(replicas, workload.kind == "Deployment" and _surges(workload, replicas))


def _autoscaled(workload: Object, others: Sequence[Object]) -> Iterator[int]:
    kind, namespace, name = workload.identity
    for each in others:
        target = [probe(each.value, "spec", "scaleTargetRef", key) for key in ("kind", "name")]
        is_its = (target[0] or "Deployment", each.identity.namespace, target[1])
        if each.kind in _SCALERS and is_its == (kind, namespace, name):
            key, default = _SCALERS[each.kind]
            yield count(get(each.value, "spec", key), default)


def _surges(deployment: Object, replicas: int) -> bool:
    strategy = get(deployment.value, "spec", "strategy")
    surge, spare = (
        text(get(strategy, "rollingUpdate", key)) or "25%" for key in ("maxSurge", "maxUnavailable")
    )
    if text(get(strategy, "type")) == "Recreate" or surge in ("0", "0%"):
        return False
    # Kubernetes rounds a percentage of unavailable pods down.
    percent = re.fullmatch("([0-9]{1,3})%", spare)
    return int(percent[1]) * replicas < 100 if percent else spare == "0"


def against_quotas(
    workload: Object, scale: Scale, claim_templates: Sequence[Json], others: Sequence[Object]
) -> str:
    """Names a quota that the new claims would exceed by themselves. Empty if there is none."""
    requests = (r for each in claim_templates for r in each["spec"]["spec"]["devices"]["requests"])
    parts = sum(r.get("exactly", {}).get("deviceClassName") == CLAIMS_DRIVER for r in requests)
    for quota in others:
        if quota.identity[:2] == ("ResourceQuota", workload.identity.namespace):
            hard = mapping(get(quota.value, "spec", "hard"))
            for key, each in ((_CLAIMS_QUOTA, len(claim_templates)), (_CPUS_QUOTA, parts)):
                needed = each * (scale.replicas or 1)
                if key in hard and (most := units(quantity(key, hard[key]))) < needed:
                    return f"{quota} allows {most} of {key}, and it would need {needed}"
    return ""
