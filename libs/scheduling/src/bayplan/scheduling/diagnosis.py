"""Says, in figures, why requests cannot be met."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from bayplan.dra.selection import untolerated
from bayplan.dra.slices import REPLICAS_CAPACITY, Amount, Device, DeviceId, Pool, is_numa_attribute
from bayplan.scheduling.search import Option, value_of
from bayplan.scheduling.usage import Usage
from bayplan.scheduling.verdict import Lack, shortage

Requests = Sequence[Sequence[Option]]


@dataclass(frozen=True)
class Diagnosis:
    """Compares requests with what is free now, and with what an idle node would have."""

    usage: Usage
    pools: Sequence[Pool]

    def evident(self, requests: Requests, among: set[Device] | None = None) -> Iterator[Lack]:
        """What rules the requests out with no search. Requests for the same devices add up."""
        alike = defaultdict(list)
        for options in requests:
            first, wish = options[0], replace(options[0].request, name="", count=0)
            rivals = not (wish.admin_access or any(each.shareable for each in self._room(first)))
            if len(options) == 1 and rivals and not wish.wants_all:
                alike[repr(wish)].append(first)
            elif all(lacks := [self._lack(each, each.request.count, among) for each in options]):
                for place, unmet in enumerate(filter(None, lacks)):
                    yield dataclasses.replace(unmet, is_fallback=place > 0)
        for same in alike.values():
            if lack := self._lack(same[0], sum(each.request.count for each in same), among):
                yield lack

    def after_search(self, requests: Requests, names: dict[str, str]) -> Lack:
        """For requests that can each be met, but not together. `names` are the claims'."""
        options = [option for each in requests for option in each]
        holders = self.usage.holders(device for each in options for device in each.devices)
        ties = dict.fromkeys((each.claim, tie) for each in options for tie in each.constraints)
        for claim, tie in ties:
            tied = [
                r for r in requests if all(o.claim == claim and tie in o.constraints for o in r)
            ]
            groups = defaultdict(set)
            for device in (device for each in tied for option in each for device in option.takes):
                if value_of(device, tie.attribute):
                    groups[device.attributes[tie.attribute]].add(device)
            lacks = {value: next(self.evident(tied, groups[value]), None) for value in groups}
            if tied and all(lacks.values()) and (tie.match_attribute or not groups):
                what = "NUMA node" if is_numa_attribute(tie.attribute) else tie.attribute
                parts = sorted(
                    f"on {what} {v}, {lack.message}" for v, lack in lacks.items() if lack
                )
                shown = "; ".join(parts[:8]) or f"none of its devices has {tie.attribute}"
                message = f"claim {names[claim]} fits on no one {what}: {shown}"
                return Lack("constraint", message, holders=holders, by_dra=True)
        labels = ", ".join(dict.fromkeys(each.label for each in options))
        rules = ", ".join(dict.fromkeys(tie.attribute for _, tie in ties))
        message = f"its free devices cannot meet all requests at once ({labels})"
        message += f" under the constraints on {rules}" * bool(rules)
        return Lack("constraint", message, holders=holders, by_dra=True)

    @cached_property
    def _idle(self) -> tuple[Usage, dict[DeviceId, Device]]:
        pools = [pool.emptied for pool in self.pools]
        return Usage(pools), {device.id: device for pool in pools for device in pool.devices}

    def _when_idle(self, takes: Mapping[Device, Mapping[str, Amount]]) -> int:
        """How many of the devices could be had with nothing held."""
        usage, listed = self._idle
        return usage.at_most(listed[d.id] for d in takes if usage.has_room(listed[d.id], takes[d]))

    def _room(self, option: Option) -> list[Device]:
        return [device for device in option.takes if option.can_have(device, self.usage)]

    def _lack(self, option: Option, needed: int, among: set[Device] | None) -> Lack | None:
        devices = [each for each in option.devices if among is None or each in among]
        if option.request.wants_all:
            needed = max(len(set(option.everything).intersection(devices)), 1)
        free = self.usage.at_most(d for d in devices if option.can_have(d, self.usage))
        if free >= needed:
            return None
        holders = self.usage.holders(devices)
        takes = {device: option.takes[device] for device in devices if device in option.takes}
        tainted = [device for device in takes if option.is_tainted(device)]
        taints = (t for d in tainted for t in untolerated(d.taints, option.request.tolerations))
        named = ", ".join(dict.fromkeys(map(str, taints)))
        suffix = f"; {self._when_idle({d: takes[d] for d in tainted})} tainted {named}" * bool(
            tainted
        )
        usable = [d for d in takes if not (self.usage.whole[d.id] or option.is_tainted(d))]
        usable = [device for device in usable if self.usage.has_room(device, {})]
        for name in option.asked if takes else ():
            most = max((self.usage.left(device, name) for device in usable), default=0)
            if most < (amount := min(each[name] for each in takes.values())):
                what, size = name.replace("_", "-"), max(d.capacity[name].value for d in takes)
                short, what = what, f"{what} on one device of {option.label}"
                message = shortage(what if name == REPLICAS_CAPACITY else short, amount, most)
                message += suffix
                return Lack("amount", message, what, amount, most, size, holders, tainted, True)
        total = self._when_idle(takes)
        label = option.label
        if devices and not takes and (asked := option.request.capacity.requests):
            label += " with " + " and ".join(f"{name} {amount}" for name, amount in asked.items())
        message = shortage(label, needed, free) + suffix if total else f"it offers no {label}"
        return Lack("amount", message, label, needed, free, total, holders, tainted, True)
