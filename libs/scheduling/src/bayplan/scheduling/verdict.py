"""The answer for one pod and one node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bayplan.common.quantity import format_bytes
from bayplan.dra.slices import Amount, Device


class UndecidedError(Exception):
    """The answer cannot be worked out here. The message says why."""


class Pick(NamedTuple):
    """One device, chosen for one request."""

    request: str
    device: Device
    takes: Mapping[str, Amount]
    """Of a shareable device: how much of each capacity."""
    admin: bool = False


@dataclass(frozen=True)
class Lack:
    """One reason why a pod does not fit a node."""

    kind: Literal["claim", "class", "error", "node", "selector", "amount", "constraint"]
    """The first two hold on every node. An error makes the scheduler give up on all of them."""
    message: str
    resource: str = ""
    """What is asked for: a resource, a class, or a description of devices."""
    needed: Amount = 0
    free: Amount = 0
    total: Amount = 0
    """What would be free if nothing were held or tainted."""
    holders: Mapping[str, int] = field(default_factory=dict)
    """The pods that have some of it, as namespace/name, with the number of devices."""
    tainted: Sequence[Device] = ()
    by_dra: bool = False
    notes: Sequence[str] = ()
    """The faults of the node's pools, which may be the cause."""
    is_fallback: bool = False
    """It is of a later entry of `firstAvailable`: meeting this or the one before would do."""


@dataclass(frozen=True)
class Verdict:
    """Whether a pod fits a node, and with which devices."""

    lacks: Sequence[Lack] = ()
    doubts: Sequence[str] = ()
    allocations: Mapping[str, Sequence[Pick]] | None = None
    """By the pod's entry for a claim, or by extended resource. None unless all were found."""

    @property
    def fits(self) -> bool | None:
        """None where nothing is known to be lacking, but something could not be checked."""
        return False if self.lacks else None if self.doubts else True

    @property
    def reason(self) -> str:
        parts = [
            part
            for each in self.lacks
            for part in ("or else " * each.is_fallback + each.message, *each.notes)
        ]
        return "; ".join(dict.fromkeys(parts or self.doubts))


def figure(resource: str, amount: Amount) -> str:
    """An amount for people: 2.5 of CPUs, 1Gi of memory."""
    name = resource.partition(" ")[0]
    in_bytes = name.startswith(("hugepages", "ephemeral-storage")) or name.endswith("memory")
    return format_bytes(int(amount)) if in_bytes else f"{float(amount):.12g}"


def shortage(resource: str, needed: Amount, free: Amount) -> str:
    return f"needs {figure(resource, needed)} of {resource}; it has {figure(resource, free)} free"
