"""`paths`: device nodes by glob, alone or in groups."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bayplan.hardware.device import Device, DeviceNode, Mount
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural, nodes_at
from bayplan.hardware.sources.fields import AbsolutePath, Access, placed
from bayplan.hardware.sources.sysfs import nodes_locality, sysfs_folder


@dataclass(frozen=True, kw_only=True)
class Member(Access):
    """One glob, and how its matches are given to a container."""

    shorthand: ClassVar = "path"
    path: AbsolutePath = ""
    """A node, a symlink to one, or a folder of them. May be a glob."""
    container_path: AbsolutePath = ""
    """Where it appears in the container. Ending in a slash, it goes into that folder."""
    mount: bool = False
    """Bind-mount it, rather than give it as a device."""
    read_only: bool = False
    """For a mount."""
    optional: bool = False
    """The group is offered without it."""
    shared: bool = False
    """Every device of the group gets all its matches, and other resources may list it too."""

    def __post_init__(self) -> None:
        if not self.path:
            raise ValueError("add the key 'path'")


@dataclass(frozen=True, kw_only=True)
class PathEntry(Member):
    """One item of `paths`: a glob, or a group of them."""

    group: tuple[Member, ...] = ()
    """Paths that are allocated together."""

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.group):
            raise ValueError("give either a path, such as /dev/ttyUSB*, or a group of paths")
        defaults = vars(Member(path="/"))
        if self.group and any(vars(self)[k] != v for k, v in defaults.items() if k != "path"):
            raise ValueError("move the other keys onto the group's paths")


@dataclass(frozen=True)
class Paths:
    """Finds device nodes by glob."""

    shorthand: ClassVar = "entries"
    entries: tuple[PathEntry, ...]
    """Each match of each entry is one device."""

    def scan(self, host: Host) -> Iterator[Device]:
        if not self.entries:
            host.note("its list of paths is empty")
        for entry in self.entries:
            yield from _devices(host, entry.group or (entry,))


def _devices(host: Host, members: Sequence[Member]) -> Iterator[Device]:
    found = [(member, _matches(host, member)) for member in members]
    if missing := [member.path for member, paths in found if not paths and not member.optional]:
        host.note(f"nothing matches {' or '.join(missing)}")
        return
    if not (found := [(member, paths) for member, paths in found if paths]):
        host.note(f"nothing matches {' or '.join(member.path for member in members)}")
        return
    # One member, the lead, gives each device its id. Take the one that is surest to be there.
    lead, leads = min(found, key=lambda each: (each[0].shared, each[0].mount, each[0].optional))
    partners = [
        (member, {key: [path] for key, path in leads.items()})
        if member is lead
        else (member, _partners(host, member, paths, leads))
        for member, paths in found
    ]
    for (member, paths), (_, paired) in zip(found, partners, strict=True):
        used = {path for key in leads for path in paired.get(key, ())}
        if left := [path for path in paths.values() if path not in used]:
            host.note(
                f"{', '.join(left)} is left out: it has no partner in {lead.path}; "
                "narrow the glob, or say shared: true on a path that goes with every device"
            )
        by_order = not (member.shared or "" in paths or paths.keys() & leads.keys())
        if by_order and len(paths) != len(leads) and not _by_owner(host, paths, leads):
            host.note(
                f"the {len(leads)} of {lead.path} and the {len(paths)} of {member.path} are paired "
                "in order, which may be wrong; write a group for each device"
            )
    for key, path in leads.items():
        if lacking := [m.path for m, paths in partners if key not in paths and not m.optional]:
            host.note(f"{path} has no partner in {lacking[0]}; if that is shared, say shared: true")
            continue
        parts = [(member, each) for member, paths in partners for each in paths.get(key, ())]
        yield _device(host, path, parts)


def _matches(host: Host, member: Member) -> dict[str, str]:
    """In natural order, by the text that the wildcards matched."""
    pattern = member.path.rstrip("/")
    literals = re.split(r"[*?]|\[.*?\]", pattern)
    paths = sorted(host.glob(pattern), key=natural)
    found = {}
    for path in paths:
        if member.mount or nodes_at(host, path):
            found[path.removeprefix(literals[0]).removesuffix(literals[-1])] = path
        elif any(host.link_name(f"{path}/{name}") for name in host.names(path)):
            host.note(f"{path} has only symlinks; write {path}/* for one device for each")
    return found


def _partners(
    host: Host, member: Member, paths: dict[str, str], leads: dict[str, str]
) -> dict[str, list[str]]:
    """The paths of `member` that go with each lead.

    pcmC1D0c goes with controlC1 by its name, even if card 0 lacks one. renderD128 goes with the
    card of the same GPU. Where neither tells, they pair up in order.
    """
    if member.shared or (member.mount and "" in paths):
        return {key: list(paths.values()) for key in leads}
    if paths.keys() & leads.keys():
        return {key: [path] for key, path in paths.items()}
    in_order = {key: [path] for key, path in zip(leads, paths.values(), strict=False)}
    return _by_owner(host, paths, leads) or in_order


def _by_owner(host: Host, paths: dict[str, str], leads: dict[str, str]) -> dict[str, list[str]]:
    """Pairs the nodes of one device. Empty unless each node is the only one of its device."""

    def owner(path: str) -> str:
        return sysfs_folder(host, path).rsplit("/", 2)[0]  # <device>/<class>/<node>

    theirs = {owner(path): path for path in paths.values()}
    ours = {owner(path): key for key, path in leads.items()}
    if (len(theirs), len(ours)) != (len(paths), len(leads)):
        return {}
    return {key: [theirs[each]] for each, key in ours.items() if each and each in theirs}


def _device(host: Host, lead: str, parts: list[tuple[Member, str]]) -> Device:
    nodes: list[DeviceNode] = []
    mounts: list[Mount] = []
    hardware: set[str] = set()
    for member, path in parts:
        inside = placed(path, member.container_path)
        if member.mount:
            mounts.append(Mount(path, inside, member.read_only))
            continue
        for node in nodes_at(host, path):
            nodes.append(member.node(node, inside + node.removeprefix(path)))
            if not member.shared:
                hardware.add(host.resolve(node))
    numa_node, attributes = nodes_locality(host, [node.host_path for node in nodes] or [lead])
    return Device(
        id=lead.removeprefix("/dev/"),
        nodes=tuple(nodes),
        mounts=tuple(mounts),
        attributes={"path": lead, **attributes},
        numa_node=numa_node,
        hardware=frozenset(hardware or [f"{host.resource}={lead}"]),
    )
