"""`count`: interchangeable devices with nothing attached, by number or from Azure's NodeInfo."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.flags import matching, whole_number
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.limits import digits_below
from bayplan.hardware.source import NotKnownYetError, Surroundings
from bayplan.hardware.sources.device_nodes import natural

MAX_COUNT = 100_000


def parse_count(text: str) -> int | Literal["nodeinfo"]:
    if text.lower() == "nodeinfo":
        return "nodeinfo"
    try:
        number = whole_number(text)
    except ValueError:
        raise ValueError(f"{text[:80]!r} must be a whole number or the word nodeinfo") from None
    if number > MAX_COUNT:
        raise ValueError(f"{number:,} is above the limit of {MAX_COUNT:,}")
    return number


_parse_prefix = matching(
    "[-A-Za-z0-9_.]{1,32}", "must be at most 32 letters, digits, '-', '_' and '.'"
)


@dataclass(frozen=True)
class Count:
    """Offers a number of devices that have no hardware."""

    shorthand: ClassVar = "number"
    number: Annotated[int | Literal["nodeinfo"], parse_count]
    """A number, or nodeinfo: the entries of this resource's type in the node's NodeInfo."""
    prefix: Annotated[str, _parse_prefix] = "NIC"
    """Ids are <prefix>-0, <prefix>-1 and so on."""

    def scan(self, host: Host) -> list[Device]:
        if self.number != "nodeinfo":
            return self.devices(self.number)
        if not isinstance(host.news, Counter):
            raise NotKnownYetError("waiting for the cluster's NodeInfo to list this node's devices")
        if not host.news[host.resource]:
            host.note(f"the NodeInfo lists only {', '.join(sorted(host.news)) or 'nothing'}")
        return self.devices(min(host.news[host.resource], MAX_COUNT))

    def fixed_size(self) -> tuple[int, int]:
        number = 0 if self.number == "nodeinfo" else self.number
        return number, number * len(f"{self.prefix}-") + digits_below(number)

    def devices(self, count: int, *, keep: Collection[str] = ()) -> list[Device]:
        """`count` devices: first those in `keep`, which pods hold, then the lowest numbers."""
        ours = sorted((id_ for id_ in keep if id_.startswith(f"{self.prefix}-")), key=natural)
        ids: Iterable[str] = dict.fromkeys([*ours, *(f"{self.prefix}-{n}" for n in range(count))])
        chosen = sorted(list(ids)[:count], key=lambda id_: (len(id_), id_))
        variable = f"{self.prefix}-{{index}}"
        return [Device(id=id_, env={variable: id_}) for id_ in chosen]

    async def watch(self, surroundings: Surroundings) -> AsyncIterator[Counter[str]]:
        """Yields the counts by type. While the NodeInfo is missing or empty, nothing changes."""
        if self.number != "nodeinfo" or not surroundings.client:
            return
        from bayplan.common.kube.list_watch import ListWatch
        from bayplan.common.kube.objects import AnyObject
        from bayplan.common.kube.resources import Resource

        name = surroundings.node_name
        kind = Resource("multitenancy.acn.azure.com", "v1alpha1", "nodeinfo")
        infos = ListWatch(surroundings.client, kind, AnyObject, fields=f"metadata.name={name}")
        async with Supervisor() as tasks:
            tasks.start("nodeinfo-watch", infos.run)
            async for _ in infos.objects.watch():
                if (info := infos.get(name)) and (listed := info.status.get("deviceInfos")):
                    yield Counter(entry.get("deviceType", "") for entry in listed)
