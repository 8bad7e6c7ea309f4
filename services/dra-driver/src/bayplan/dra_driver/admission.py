"""Decides what a claim is granted, or why it is refused. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from bayplan.dra_driver.claims import Allocation, RefusedError
from bayplan.dra_driver.hooks import has_hooks
from bayplan.dra_driver.offer import Offer, Offered
from bayplan.dra_driver.parameters import takes_parameters, typed_parameters
from bayplan.dra_driver.pods import ClaimingPod
from bayplan.dra_driver.store import Grant, Record


class Holder(NamedTuple):
    record: Record
    grant: Grant


def grants_for(allocations: Sequence[Allocation], offer: Offer, *, pool: str) -> tuple[Grant, ...]:
    """Raises RefusedError."""
    found = []
    for allocation in allocations:
        if allocation.pool != pool:
            raise RefusedError(f"device {allocation.device} is on {allocation.pool}, not on {pool}")
        if not (offered := offer.find(allocation.device)):
            raise RefusedError(
                f"{pool} has no device {allocation.device}; it was unplugged, or is no longer in "
                "the inventory"
            )
        found.append((allocation, offered))
    has_taker = any(takes_parameters(offered.resource) for _, offered in found)
    return tuple(
        replace(
            grant_of(allocation.device, offered, admin=allocation.admin),
            request=allocation.request,
            share_id=allocation.share_id,
            shares=allocation.shares,
            parameters=_parameters(allocation, offered, has_taker=has_taker),
        )
        for allocation, offered in found
    )


def grant_of(name: str, offered: Offered | None, *, admin: bool) -> Grant:
    if not offered:
        return Grant(device=name, admin=admin)
    return Grant(
        device=name,
        resource=offered.resource.name,
        physical_id=offered.device.id,
        hardware=tuple(sorted(offered.device.hardware)),
        admin=admin,
        hooked=has_hooks(offered.resource) and not admin,
    )


def _parameters(allocation: Allocation, offered: Offered, *, has_taker: bool) -> Any:
    """Every entry must be valid. The strongest wins whole: the claim's last, else the class's."""
    if allocation.admin:
        return None
    if not takes_parameters(offered.resource):
        # An entry for all requests may be meant for another device of the claim.
        for config in allocation.configs:
            if config.parameters and (config.targeted or not has_taker):
                raise RefusedError(
                    f"{offered.resource.name} takes no parameters; "
                    f"remove them from the {config.origin}"
                )
        return None
    for config in allocation.configs:
        typed_parameters(offered.resource, config.parameters, origin=config.origin)
    if allocation.configs:
        return allocation.configs[-1].parameters
    typed_parameters(offered.resource, None)
    return None


def check_free(grant: Grant, offered: Offered, holders: Iterable[Holder]) -> None:
    """Raises RefusedError unless the physical device, with these holders, has room for `grant`."""
    if grant.admin:
        return
    if offered.fault:
        raise RefusedError(f"device {grant.device} cannot be used: {offered.fault}")
    shares = grant.shares
    for record, other in holders:
        if other.admin:
            continue
        if record.cleanup_error:
            raise RefusedError(f"device {grant.device} cannot be used: {record.cleanup_error}")
        shares += other.shares
        same_slot = other.device == grant.device and not (grant.share_id and other.share_id)
        if same_slot or shares > offered.replicas:
            taken = "is" if same_slot else f"has {offered.replicas} replicas, and the last is"
            raise RefusedError(
                f"device {grant.device} {taken} still held by claim {record.claim}; "
                "it is free once that claim is unprepared"
            )
        if grant.hooked and typed_parameters(
            offered.resource, grant.parameters
        ) != typed_parameters(offered.resource, other.parameters):
            raise RefusedError(
                f"device {grant.device} is shared with claim {record.claim}, "
                "which set it up with other parameters"
            )
    if shares > offered.replicas:
        raise RefusedError(f"device {grant.device} has only {offered.replicas} replicas")


def with_neighbours(records: Sequence[Record], pod: ClaimingPod | None) -> list[Record]:
    """Fills in `beside`. Without the pod, all of the devices are taken to meet in one container."""
    grants = [(record.claim.name, grant) for record in records for grant in record.grants]
    containers = [
        {
            grant.device
            for claim, grant in grants
            if (claim, "") in uses or (claim, grant.request) in uses
        }
        for uses in (pod.uses() if pod else ())
    ]
    groups: list[set[str]] = []
    for devices in containers if pod else [{grant.device for _, grant in grants}]:
        joined = devices.union(*(group for group in groups if group & devices))
        groups = [*(group for group in groups if not group & devices), joined]
    order = list(dict.fromkeys(grant.device for _, grant in grants))
    beside: dict[str, tuple[str, ...]] = {}
    for group in groups:
        if len(group) > 1:
            beside |= dict.fromkeys(group, tuple(name for name in order if name in group))
    return [
        replace(r, grants=tuple(replace(g, beside=beside.get(g.device, ())) for g in r.grants))
        for r in records
    ]
