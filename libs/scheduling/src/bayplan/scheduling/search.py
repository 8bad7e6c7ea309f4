"""Finds devices for a pod's requests: the first fit in the slices' order, with backtracking."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb

from bayplan.dra.claims import Constraint, Request
from bayplan.dra.selection import untolerated
from bayplan.dra.slices import Amount, Device, amount_of
from bayplan.scheduling.usage import Usage
from bayplan.scheduling.verdict import Pick, UndecidedError

MAX_RESULTS = 32
"""The API's limit on the devices of one claim."""


class GiveUpError(Exception):
    """The scheduler would stop with an error here, and try no other device or node."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Option:
    """One way to meet a request, on one node."""

    claim: str
    request: Request
    constraints: Sequence[Constraint]
    """Those of the claim's that cover it."""
    label: str
    """What it asks for, for people."""
    devices: Sequence[Device]
    """Those that it selects, and those on which a selector fails."""
    broken: frozenset[Device]
    """The latter."""

    @cached_property
    def asked(self) -> dict[str, Amount]:
        return {name: amount_of(each) for name, each in self.request.capacity.requests.items()}

    @cached_property
    def takes(self) -> dict[Device, Mapping[str, Amount]]:
        """For each device whose capacities could serve the request, what it would take of them."""
        found: dict[Device, Mapping[str, Amount]] = {}
        for device in self.devices:
            amounts = {
                name: amount
                for name, each in device.capacity.items()
                if (amount := each.consumed_by(self.asked.get(name))) is not None
            }
            valid = self.asked.keys() <= amounts.keys() and len(amounts) == len(device.capacity)
            if valid and device not in self.broken:
                found[device] = amounts
        return found

    def error_on(self, device: Device) -> str:
        """For one of the broken."""
        return (
            f"a selector of request {self.request.name} reads an attribute that device "
            f"{device.readable_id} lacks; test for it with has()"
        )

    def is_tainted(self, device: Device) -> bool:
        return bool(device.taints and untolerated(device.taints, self.request.tolerations))

    def can_have(self, device: Device, usage: Usage) -> bool:
        """Leaving the claim's constraints aside."""
        in_use = usage.whole[device.id] and not self.request.admin_access
        if in_use or device not in self.takes or self.is_tainted(device):
            return False
        return usage.has_room(device, self.takes[device])

    @cached_property
    def everything(self) -> list[Device]:
        """What `allocationMode: All` stands for: the devices that are large enough."""
        return [
            device
            for device, takes in self.takes.items()
            if all(device.capacity[name].value >= amount for name, amount in takes.items())
        ]


def value_of(device: Device, attribute: str) -> tuple[type, object] | None:
    """With its type, since 1 is not true, nor a version a text. None if the device lacks it."""
    value = device.attributes.get(attribute)
    if isinstance(value, tuple):
        raise UndecidedError(f"only the scheduler can compare the lists in {attribute}")
    return None if value is None else (type(value), value)


class Search:
    """One search for devices that meet a pod's requests. It leaves the usage as it found it."""

    def __init__(self, requests: Sequence[Sequence[Option]], usage: Usage, steps: int) -> None:
        self._requests = requests
        self._usage = usage
        self.steps = steps
        """How many more devices may be looked at."""
        self.dead_ends = 0
        """About how many the scheduler meets, which takes none of this search's shortcuts."""
        self._options = [option for options in requests for option in options]
        self._picks: list[tuple[Option, Pick]] = []

    def run(self) -> list[tuple[Option, Pick]] | None:
        """Raises GiveUpError or UndecidedError."""
        try:
            return list(self._picks) if self._meet(0) else None
        except RecursionError:
            raise UndecidedError("the pod asks for too many devices to try here") from None
        finally:
            while self._picks:
                self._put_back()

    def _meet(self, index: int) -> bool:
        """Whether this request and all later ones can be met."""
        if index == len(self._requests):
            return True
        for option in self._requests[index]:
            devices = option.everything if option.request.wants_all else option.devices
            count = len(devices) if option.request.wants_all else option.request.count
            so_far = sum(other.claim == option.claim for other, _ in self._picks)
            if 0 < count <= MAX_RESULTS - so_far and self._fill(index, option, devices, count):
                return True
        return False

    def _fill(self, index: int, option: Option, devices: Sequence[Device], count: int) -> bool:
        if not count:
            return self._meet(index + 1)
        if option.request.wants_all:
            if not self._is_free(option, devices[0]):
                return False
            if not self._agrees(option, devices[0]):
                raise GiveUpError(f"{option.label}: it asks for all, and they break a constraint")
            return self._try(index, option, devices, count)
        devices = [
            device
            for device in devices
            if device in option.broken
            or (self._is_free(option, device) and self._agrees(option, device))
        ]
        if not option.broken and (most := self._usage.at_most(devices)) < count:
            self.dead_ends += comb(len(devices), min(most, len(devices) // 2))
            return False
        failed: dict[Hashable, int] = {}  # With the dead ends for each way to choose the rest.
        for position, device in enumerate(devices):
            if device in option.broken:
                if self._is_taken(option, device):
                    continue
                raise GiveUpError(option.error_on(device))
            ways, before = comb(len(devices) - position - 1, count - 1), self.dead_ends
            if failed and (likeness := self._likeness(device)) in failed:
                self.dead_ends += failed[likeness] * ways
                continue
            if self._try(index, option, devices[position:], count):
                return True
            self.dead_ends += 1
            failed[self._likeness(device)] = (self.dead_ends - before) // max(ways, 1)
        return False

    def _try(self, index: int, option: Option, devices: Sequence[Device], count: int) -> bool:
        """With the first of the devices."""
        request, device = option.request, devices[0]
        pick = Pick(request.name, device, option.takes[device], request.admin_access)
        self._picks.append((option, pick))
        self._usage.add(pick)
        if self._fill(index, option, devices[1:], count - 1):
            return True
        self._put_back()
        return False

    def _put_back(self) -> None:
        self._usage.add(self._picks.pop()[1], -1)

    def _is_taken(self, option: Option, device: Device) -> bool:
        if option.request.admin_access and not device.shareable:
            return any(o.claim == option.claim and p.device is device for o, p in self._picks)
        return bool(self._usage.whole[device.id]) and not option.request.admin_access

    def _is_free(self, option: Option, device: Device) -> bool:
        self.steps -= 1
        if self.steps < 0:
            raise UndecidedError("its claims have too many combinations of devices to try here")
        return not self._is_taken(option, device) and option.can_have(device, self._usage)

    def _agrees(self, option: Option, device: Device) -> bool:
        for constraint in option.constraints:
            if (value := value_of(device, constraint.attribute)) is None:
                return False
            for other, pick in self._picks:
                if other.claim == option.claim and constraint in other.constraints:
                    same = value_of(pick.device, constraint.attribute) == value
                    if same != bool(constraint.match_attribute):
                        return False
        return True

    def _likeness(self, device: Device) -> Hashable:
        """Devices that are alike to every request can swap places, so they fail alike."""
        if device.shareable or self._usage.whole[device.id]:
            return device
        self.steps -= len(self._options)
        return tuple(device.consumes.items()), *(
            (
                device in option.broken,
                option.can_have(device, self._usage),
                device in option.takes,
                *(value_of(device, each.attribute) for each in option.constraints),
            )
            for option in self._options
        )
