"""Which shares and groups a report lists, so that counting them gives what really fits. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from bayplan.dra_driver.offer import Group, Offer, Offered, share_name
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.inventory.shares import copies


def room_on(offered: Offered, grants: Iterable[Grant]) -> int:
    """What these holders leave of the device's counter."""
    used = sum(offered.amount(g.replicas, g.memory) for g in grants if not g.admin)
    return max(offered.total - used, 0)


def listed_shares(offered: Offered, grants: Collection[Grant]) -> Iterator[tuple[str, int, bool]]:
    """Each share's name and size, and whether others have the memory that it would need."""
    held = {grant.device: grant.memory for grant in grants if grant.memory}
    room = room_on(offered, grants)
    for size in sorted({*offered.resource.shares, *held.values()}):
        own = [name for name in held if held[name] == size]
        yield from ((name, size, False) for name in own)
        total = copies(offered.memory, size) if size in offered.resource.shares else 0
        names = (share_name(offered.name, size, copy) for copy in range(total))
        spare = [name for name in names if name not in held][: max(total - len(own), 0)]
        yield from ((name, size, turn >= room // size) for turn, name in enumerate(spare))


def listed_groups(
    offer: Offer, groups: Sequence[Group], grants: Collection[Grant]
) -> Iterator[tuple[Group, bool]]:
    """As many of one resource's groups as can be held at once, and whether others have a member.

    Groups overlap, so those that are free are the ones that the scheduler would hand out next.
    """

    def fitting(candidates: Iterable[Group], holders: Collection[Grant]) -> list[Group]:
        room = Counter({name: each.total for name, each in offer.devices.items()})
        for name in {grant.physical_name for grant in holders} & room.keys():
            room[name] = room_on(
                offer.devices[name], (g for g in holders if g.physical_name == name)
            )
        chosen = []
        for group in candidates:
            if all(room[each.name] >= each.amount() for each in group.members):
                room.subtract({each.name: each.amount() for each in group.members})
                chosen.append(group)
        return chosen

    names = {grant.group for grant in grants}
    held = [group for group in groups if group.name in names]
    spare = [group for group in groups if group.name not in names]
    free = fitting((group for group in spare if not group.obstacle), grants)
    yield from ((group, False) for group in (*held, *free))
    at_most = fitting(groups, ())
    rest = [group for group in at_most if group.name not in names and group not in free]
    rest.sort(key=lambda group: not group.obstacle)
    yield from ((group, True) for group in rest[: max(len(at_most) - len(held) - len(free), 0)])
