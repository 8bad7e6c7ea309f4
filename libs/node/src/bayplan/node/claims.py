"""Which ResourceClaims a pod uses, and which of their requests each container gets. No I/O.

A pod reaches a claim in three ways: by name, through a template, or by asking for an extended
resource that DRA serves. The last two show only in the pod's status, once the claim has been made.
"""

from collections.abc import Collection
from typing import NamedTuple

from bayplan.common.kube.objects import Key, Pod

WHOLE_CLAIM = ""
"""Stands for every request of a claim."""


class ClaimDevice(NamedTuple):
    """One device of one claim, of any driver."""

    claim: Key
    driver: str
    pool: str
    device: str


def claims_by_entry(pod: Pod) -> dict[str, str]:
    """Each claim's name, by its entry in `spec.resourceClaims`. Unmade claims are left out."""
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    names = {
        entry.name: entry.resource_claim_name
        or entry.source.get("resourceClaimName")
        or made.get(entry.name)
        for entry in pod.spec.resource_claims
    }
    return {entry: name for entry, name in names.items() if name}


def claim_names(pod: Pod) -> list[str]:
    """Every ResourceClaim of the pod, each once. All are in the pod's namespace."""
    extended = pod.status.extended_resource_claim_status
    names = [*claims_by_entry(pod).values(), extended.resource_claim_name if extended else ""]
    return list(dict.fromkeys(filter(None, names)))


def requests_used(pod: Pod, container_name: str) -> dict[str, set[str]]:
    """The container's claims by name, each with the requests that it gets. See `includes`."""
    names = claims_by_entry(pod)
    used: dict[str, set[str]] = {}
    for container in pod.all_containers:
        for use in container.resources.claims:
            if container.name == container_name and use.name in names:
                used.setdefault(names[use.name], set()).add(use.request)
    if extended := pod.status.extended_resource_claim_status:
        for mapping in extended.request_mappings:
            if mapping.container_name == container_name:
                used.setdefault(extended.resource_claim_name, set()).add(mapping.request_name)
    return used


def containers_given(pod: Pod, claim: str, allocated_for: str) -> frozenset[str]:
    """The names of the containers that get a device which was allocated for a claim's request."""
    names = (each.name for each in pod.all_containers)
    return frozenset(
        n for n in names if includes(requests_used(pod, n).get(claim, ()), allocated_for)
    )


def includes(requests: Collection[str], allocated_for: str) -> bool:
    """Whether a container with these requests gets a device that was allocated for a request.

    An allocation names one of a request's `firstAvailable` choices as "request/subrequest".
    """
    names = (WHOLE_CLAIM, allocated_for, allocated_for.partition("/")[0])
    return any(name in requests for name in names)
