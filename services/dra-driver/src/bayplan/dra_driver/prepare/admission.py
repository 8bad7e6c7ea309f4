"""Decides what a claim is granted, or why it is refused. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from bayplan.common.kube.objects import Pod
from bayplan.common.quantity import format_bytes
from bayplan.dra.claims import AllocatedDevice, RefusedError
from bayplan.dra.slices import REPLICAS_CAPACITY
from bayplan.dra_driver.offer import Offer, Offered
from bayplan.dra_driver.prepare.parameters import typed_parameters
from bayplan.dra_driver.state.records import ClaimGrant, Grant, Record, grant_of
from bayplan.hardware.inventory.cordons import CORDON_TAINT
from bayplan.node.claims import includes, requests_used
from bayplan.node.ledger.records import DeviceKey


class HeldError(RefusedError):
    """Refuses a claim because of others, the `holders`, which have its device."""

    def __init__(self, message: str, holders: Iterable[ClaimGrant]) -> None:
        super().__init__(message)
        self.holders = [each.record for each in holders]


def grants_for(
    devices: Sequence[AllocatedDevice], offer: Offer, earlier: Record | None = None
) -> tuple[Grant, ...]:
    """Gives a grant for each device, and for each member of a group. Raises RefusedError.

    A group that is no longer offered is known from the claim's `earlier` record.
    """
    found = []
    for each in devices:
        stored = [g for g in (earlier.grants if earlier else ()) if g.group == each.device]
        members = {grant.device: grant.group_resource for grant in stored}
        if group := offer.groups.get(each.device):
            members = {member.name: group.resource.name for member in group.members}
        for name in members or [each.device]:
            if not (offered := offer.find(name)):
                raise RefusedError(
                    f"{each.pool} has no device {name}; it was unplugged, or is no longer in "
                    "the inventory"
                )
            via = each.device if members else ""
            grant = grant_of(name, offered, admin=each.admin, share_id=each.share_id, group=via)
            found.append((each, replace(grant, group_resource=members.get(name, "")), offered))
    has_taker = any(offered.schema for _, _, offered in found)
    return tuple(
        replace(
            grant,
            request=each.request,
            tolerates_cordon=each.tolerates(CORDON_TAINT),
            replicas=max(each.consumed.get(REPLICAS_CAPACITY, 1), 1),
            parameters=_parameters(each, offered, has_taker=has_taker, grouped=bool(grant.group)),
        )
        for each, grant, offered in found
    )


def _parameters(
    allocation: AllocatedDevice, offered: Offered, *, has_taker: bool, grouped: bool
) -> Any:
    """The parameters for this device: the claim's last entry, else the class's last.

    Raises RefusedError if any entry is not valid.
    """
    typed = partial(typed_parameters, offered.resource.name, offered.schema)
    if allocation.admin:
        return None
    if not offered.schema:
        # An entry for all requests, or for a group, may be meant for another device of the claim.
        for config in allocation.configs:
            if config.parameters and ((config.targeted and not grouped) or not has_taker):
                raise RefusedError(
                    f"{offered.resource.name} takes no parameters; "
                    f"remove them from the {config.origin}"
                )
        return None
    for config in allocation.configs:
        typed(config.parameters, config.origin)
    if allocation.configs:
        return allocation.configs[-1].parameters
    typed(None)
    return None


def check_free(
    record: Record,
    offer: Offer,
    holders_of: Callable[[str], Iterable[ClaimGrant]],
    unsaved: Iterable[Record],
) -> list[DeviceKey]:
    """The claim's devices. Raises RefusedError unless each has room beside its holders, among
    whom are the `unsaved` claims that the same call has admitted.
    """
    others = [ClaimGrant(each, grant) for each in unsaved for grant in each.grants]
    keys = []
    for grant in record.grants:
        if not (offered := offer.devices.get(name := grant.physical_name)):
            raise RefusedError(f"device {grant.physical_id} is no longer offered")
        rivals = [each for each in others if each.grant.physical_name == name]
        _check_room(grant, offered, [*holders_of(name), *rivals])
        others.append(ClaimGrant(record, grant))
        keys.append(offered.key)
    return keys


def _check_room(grant: Grant, offered: Offered, holders: Sequence[ClaimGrant]) -> None:
    if grant.admin:
        return
    label = offered.device.label
    if obstacle := offered.fault if grant.tolerates_cordon else offered.obstacle:
        raise RefusedError(f"device {label} cannot be used: {obstacle}")
    used = offered.amount(grant.replicas, grant.memory)
    size = (
        f"{format_bytes(offered.memory)} of memory"
        if offered.memory
        else f"{offered.replicas} replicas"
    )
    typed = partial(typed_parameters, offered.resource.name, offered.schema)
    for record, other in holders:
        if other.admin:
            continue
        if record.cleanup_error:
            raise RefusedError(f"device {label} cannot be used: {record.cleanup_error}")
        used += offered.amount(other.replicas, other.memory)
        same_slot = other.entry == grant.entry and not (grant.share_id and other.share_id)
        if same_slot or used > offered.total:
            taken = "is" if same_slot or offered.total == 1 else f"has {size}, and the last is"
            raise HeldError(
                f"device {label} {taken} still held by claim {record.claim}; "
                "it is free once that claim is unprepared",
                holders,
            )
        if typed(grant.parameters) != typed(other.parameters):
            raise HeldError(
                f"device {label} is shared with claim {record.claim}, "
                "which set it up with other parameters",
                holders,
            )
    if used > offered.total:
        raise RefusedError(f"device {label} has only {size}")


def with_neighbours(records: Sequence[Record], pod: Pod | None) -> list[Record]:
    """The records, with each grant told which devices share a container with it.

    Without the pod, all of the devices are taken to meet in one container.
    """
    grants = [(record.claim.name, grant) for record in records for grant in record.grants]
    order = list(dict.fromkeys(grant.device for _, grant in grants))
    passing, lasting = _devices_by_container(grants, pod) if pod else ([], [set(order)])
    groups: list[set[str]] = []
    for devices in (*passing, *lasting):
        joined = devices.union(*(group for group in groups if group & devices))
        groups = [*(group for group in groups if not group & devices), joined]

    def listed(devices: Sequence[set[str]]) -> tuple[str, ...]:
        common = set.intersection(*devices) if devices else set()
        return tuple(name for name in order if name in common) if len(common) > 1 else ()

    shares = {grant.device for _, grant in grants if grant.memory}

    def told(grant: Grant) -> Grant:
        def having(candidates: list[set[str]]) -> list[set[str]]:
            return [each for each in candidates if grant.device in each]

        # A share sets one sum in all of its containers. A program that is told too much is ended
        # for using it, so the sum is of what they all have. Those that keep running decide.
        users = having(lasting) or having(passing) if grant.memory else []
        summed = listed([each & shares for each in users])
        return replace(grant, beside=listed(having(groups)), shares_beside=summed)

    return [replace(record, grants=tuple(map(told, record.grants))) for record in records]


def _devices_by_container(
    grants: Sequence[tuple[str, Grant]], pod: Pod
) -> tuple[list[set[str]], list[set[str]]]:
    """Those of the init containers that end, and those of the other containers."""
    passing: list[set[str]] = []
    lasting: list[set[str]] = []
    for container in pod.all_containers:
        used = requests_used(pod, container.name)
        own = {g.device for claim, g in grants if includes(used.get(claim, ()), g.request)}
        (passing if pod.ends_early(container) else lasting).append(own)
    return passing, lasting
