"""What is stored of a prepared claim. These types are the checkpoint's format."""

from typing import Any, NamedTuple

from msgspec import Struct, field

from bayplan.dra.claims import Ref
from bayplan.dra_driver.offer import Offered, has_hooks, physical_name
from bayplan.node.ledger.records import DeviceKey


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One device of a claim."""

    device: str
    """Its name in the ResourceSlice."""
    request: str = ""
    resource: str = ""
    physical_id: str = ""
    hardware: tuple[str, ...] = ()
    """For the ledger."""
    origin: str = ""
    """`Resource.source_digest`. While it stays, a device that goes was unplugged."""
    admin: bool = False
    share_id: str = ""
    """Set where the scheduler allocated a share of the device's capacity."""
    shares: int = 1
    """How many of the device's replicas it takes."""
    parameters: Any = None
    beside: tuple[str, ...] = ()
    """The devices that some container gets along with it, itself included, if there are any."""
    hooked: bool = False
    """Its source has something to do before and after use."""
    env: dict[str, str] = field(default_factory=dict)
    """What the prepare hook returned."""

    @property
    def key(self) -> DeviceKey:
        return DeviceKey(self.resource, self.physical_id)

    @property
    def physical_name(self) -> str:
        return physical_name(self.device)


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    claim: Ref
    grants: tuple[Grant, ...]
    pods: tuple[Ref, ...] = ()
    partial: bool = False
    """Recovered: it tells which devices are held, but not enough to write a spec."""
    cleanup_error: str = ""
    """The claim is unprepared, but these devices are not yet fit for another."""

    @property
    def uid(self) -> str:
        return self.claim.uid

    @property
    def devices(self) -> set[str]:
        return {grant.device for grant in self.grants}

    def is_of_allocation(self, other: "Record") -> bool:
        """Whether both have the same devices. A claim can be allocated anew under the same UID."""

        def slots(record: Record) -> set[tuple[str, bool, str]]:
            return {(g.device, g.admin, "" if g.admin else g.share_id) for g in record.grants}

        return not self.cleanup_error and slots(self) == slots(other)


class ClaimGrant(NamedTuple):
    """One holder of a device: a grant, with the claim that has it."""

    record: Record
    grant: Grant


def grant_of(name: str, offered: Offered | None, *, admin: bool, share_id: str) -> Grant:
    if not offered:
        return Grant(device=name, admin=admin, share_id=share_id)
    return Grant(
        device=name,
        resource=offered.resource.name,
        physical_id=offered.device.id,
        hardware=tuple(sorted(offered.device.hardware)),
        origin=offered.resource.source_digest,
        admin=admin,
        share_id=share_id,
        hooked=has_hooks(offered.resource) and not admin,
    )
