"""What is stored of a prepared claim. These types are the checkpoint's format."""

from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from bayplan.dra.claims import Ref
from bayplan.dra_driver.offer import Offered, physical_name, share_size
from bayplan.hardware import this_boot
from bayplan.hardware.inventory.shares import share_suffix
from bayplan.node.ledger.records import DeviceKey


class Additions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a step adds for one grant, as plain JSON data."""

    env: dict[str, str] = field(default_factory=dict)
    """Variables, which combine with other devices' as the device's own do."""
    edits: dict[str, list[Any]] = field(default_factory=dict)
    """The lists of CDI's `containerEdits`: mounts, deviceNodes, hooks and so on."""
    status: dict[str, Any] = field(default_factory=dict)
    """Fields of the device's entry in the claim's `status.devices`, such as networkData."""


class StepRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is stored of one step of one grant."""

    saved: Any = None
    """What its undo needs."""
    added: Additions = field(default_factory=Additions)


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a claim that is one device, or a share of one."""

    device: str
    """Its name in the ResourceSlice."""
    group: str = ""
    """Where the claim has it as a member of a group: the name of that group's entry."""
    group_resource: str = ""
    request: str = ""
    resource: str = ""
    physical_id: str = ""
    hardware: tuple[str, ...] = ()
    """For the ledger."""
    origin: str = ""
    """`Resource.source_digest`. While it stays, a device that goes was unplugged."""
    admin: bool = False
    tolerates_cordon: bool = False
    share_id: str = ""
    """Set where the scheduler allocated a share of the device's capacity."""
    replicas: int = 1
    """How many of the device's replicas it takes."""
    memory: int = 0
    """The bytes of the device's memory that it is limited to; 0 where it is not a share of it."""
    parameters: Any = None
    beside: tuple[str, ...] = ()
    """The devices that some container gets along with it, itself included, if there are any."""
    shares_beside: tuple[str, ...] = ()
    """Of a share: those that all of its containers get, itself included, if there are others."""
    steps: dict[str, StepRecord] = field(default_factory=dict)
    """By name: the steps that set it up, and that must be undone."""

    @property
    def added(self) -> Additions:
        """What all of its steps have added."""
        merged = Additions()
        for step in self.steps.values():
            merged.env.update(step.added.env)
            merged.status.update(step.added.status)
            for name, edits in step.added.edits.items():
                merged.edits.setdefault(name, []).extend(edits)
        return merged

    @property
    def entry(self) -> str:
        """The name that the scheduler allocated."""
        return self.group or self.device

    @property
    def asked_for(self) -> str:
        """The resource that the claim asked for: the device's own, a share's or a group's."""
        share = share_suffix(self.memory) if self.memory and self.resource else ""
        return self.group_resource or self.resource + share

    @property
    def key(self) -> DeviceKey:
        return DeviceKey(self.resource, self.physical_id)

    @property
    def physical_name(self) -> str:
        return physical_name(self.device)


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is stored of one prepared claim."""

    claim: Ref
    grants: tuple[Grant, ...]
    pods: tuple[Ref, ...] = ()
    partial: bool = False
    """Recovered: it tells which devices are held, but not enough to write a spec."""
    cleanup_error: str = ""
    """The claim is unprepared, but these devices are not yet fit for another."""
    boot: str = ""
    """The id of the boot in which it was last prepared; empty where that is not known."""

    @property
    def predates_reboot(self) -> bool:
        """Whether the node has rebooted since, in which case no container has its devices."""
        return self.boot not in ("", this_boot.boot_id())

    @property
    def uid(self) -> str:
        return self.claim.uid

    @property
    def devices(self) -> set[str]:
        return {grant.device for grant in self.grants}

    @property
    def entries(self) -> list[list[Grant]]:
        """The grants of each result of the allocation: one, or one for each member of a group."""
        entries: dict[tuple[str, ...], list[Grant]] = {}
        for grant in self.grants:
            entries.setdefault((grant.entry, grant.share_id, grant.request), []).append(grant)
        return list(entries.values())

    def is_of_allocation(self, other: "Record") -> bool:
        """Whether both have the same devices. A claim can be allocated anew under the same UID."""

        def slots(record: Record) -> set[tuple[str, bool, str]]:
            return {
                (g.device, g.admin, "" if g.admin else g.group or g.share_id) for g in record.grants
            }

        return not self.cleanup_error and slots(self) == slots(other)


class ClaimGrant(NamedTuple):
    """One holder of a device: a grant, with the claim that has it."""

    record: Record
    grant: Grant


def grant_of(
    name: str, offered: Offered | None, *, admin: bool, share_id: str, group: str
) -> Grant:
    named = Grant(device=name, admin=admin, share_id=share_id, group=group, memory=share_size(name))
    if not offered:
        return named
    return replace(
        named,
        resource=offered.resource.name,
        physical_id=offered.device.id,
        hardware=tuple(sorted(offered.device.hardware)),
        origin=offered.resource.source_digest,
        steps={} if admin else dict.fromkeys(offered.steps, StepRecord()),
    )


def from_version_1(records: Any) -> Any:
    """Migrates the format in which a source's hooks were the only set-up."""
    for grant in (grant for record in records for grant in record["grants"]):
        grant["replicas"] = grant.pop("shares", 1)
        if grant.pop("hooked", False):
            grant["steps"] = {"hooks": {"added": {"env": grant.pop("env", {})}}}
    return records
