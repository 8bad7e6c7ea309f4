"""What the ledger's file holds. Structs are stored as arrays, so new fields go at the end."""

from typing import NamedTuple

import msgspec

from bayplan.hardware.device import BINDING, Device, Door
from bayplan.hardware.inventory.resource import Resource
from bayplan.node.proofs import raw_usb_nodes


class DeviceKey(NamedTuple):
    """Names one device of one resource."""

    resource: str
    id: str
    """`Device.id`, without a replica's number."""


class OldNodes(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The numbers that a held device had before it was unplugged, moved or edited."""

    numbers: frozenset[str]
    until: float
    """The Unix time at which the door stopped giving them out. No ledger rule reads it."""
    holders: frozenset[str] = frozenset()
    """The device's holders at that time. Empty if they were not all known."""
    edited: frozenset[str] = frozenset()
    """Those that an edit of the inventory took from the device, and that therefore still work."""
    containers: frozenset[str] | None = None
    """The ids of the node's containers at that time; no other has these numbers. None: any may."""
    exact: bool = False
    """`containers` was taken at once, so none of them has the numbers that came after these."""

    def is_unbound(self, numbers: frozenset[str]) -> bool:
        """Whether a pod lost the device's interface, which no container's restart brings back."""
        return any(number.startswith(BINDING) for number in self.numbers - numbers)


class Use(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A resource's use of a device: an offer, a record, or a door's word that the device is held.

    For a held one only `holders` counts, and `hardware` if a lost ledger must be rebuilt.
    """

    resource: str
    id: str
    hardware: frozenset[str] = frozenset()
    may_overlap: bool = False
    """It may share hardware with other resources of its own door."""
    origin: str = ""
    """`Resource.source_digest`. While it stays, a change of hardware is a replug, not an edit."""
    pinned: frozenset[str] = frozenset()
    """The paths that a holder's containers are given at every restart, wherever the device goes."""
    left: frozenset[str] = frozenset()
    """In a record: hardware that the device no longer has, and that is kept for `holders`."""
    holders: frozenset[str] = frozenset()
    """UIDs of pods or claims. Empty, or with an empty one, they are not all known."""
    numbers: frozenset[str] = frozenset()
    """`Device.numbers`: what a container that starts now is given."""
    boot: str = ""
    """The kernel's boot id. `numbers` and `old_nodes` mean nothing after a reboot."""
    old_nodes: tuple[OldNodes, ...] = ()
    """In a record: what containers that are still running may have been given. Oldest first."""
    busy: str = ""
    """In an offer: `Device.busy`."""
    proven: bool = False
    """Its holders' CDI specs mount this plug's raw USB node. So after a replug none of their
    containers starts until the door has told the ledger, and written the specs anew."""

    @property
    def key(self) -> DeviceKey:
        return DeviceKey(self.resource, self.id)


class Records(msgspec.Struct, frozen=True):
    """The whole of the ledger: each door's records."""

    uses: dict[Door, tuple[Use, ...]] = msgspec.field(default_factory=dict)
    awaiting: tuple[Door, ...] = ()
    """After the file was lost: the doors that have not yet entered their records again."""


def offer_of(
    resource: Resource, device: Device, *, by_cdi: bool, pinned: frozenset[str] = frozenset()
) -> Use:
    """What a door passes to `Ledger.offer` for one device of its catalog.

    `by_cdi` says that every holder gets the device's nodes through a CDI spec of the door's.
    """
    return Use(
        resource.name,
        device.id,
        device.hardware,
        may_overlap=resource.may_overlap,
        origin=resource.source_digest,
        pinned=pinned,
        numbers=device.numbers,
        busy=device.busy,
        proven=by_cdi and bool(raw_usb_nodes(device)),
    )
