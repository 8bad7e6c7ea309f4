"""Draws a machine: a box for each NUMA node, with its cores, its devices and who holds them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from rich import box
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from bayplan.api.report.v1.types_pb2 import Cpu, Machine, NumaNode
from bayplan.cli.output import counted, printable
from bayplan.common.cpulist import format_cpulist
from bayplan.common.quantity import format_bytes
from bayplan.node.holdings.counting import cpu_nodes
from bayplan.placement.wording import numbered

COLOURS = ("green", "cyan", "magenta", "yellow", "blue", "bright_green", "bright_cyan")
MAX_WIDTH = 100
HOLDERS_NAMED = 4


@dataclass(frozen=True)
class DrawnDevice:
    """One physical device, as the picture shows it."""

    resource: str
    id: str
    numa_node: int | None = None
    holders: Sequence[str] = ()
    healthy: bool = True
    replicas: int = 1
    cordoned: bool = False
    held: int = 0
    """In replicas."""
    note: str = ""
    """Why it is of less use than it seems, in a word."""

    @property
    def named_holders(self) -> list[str]:
        """A widely shared device shows only how much of it is held."""
        holders = list(dict.fromkeys(self.holders))
        return holders if len(holders) <= HOLDERS_NAMED else []


def machine_picture(
    machine: Machine,
    *,
    devices: Sequence[DrawnDevice] = (),
    cpu_holders: Mapping[int, str] | None = None,
    reserved_cpus: Collection[int] = (),
) -> RenderableType:
    """Each holder gets a letter as well as a colour, so the picture survives a pipe."""
    marks = _Marks(cpu_holders or {}, reserved_cpus, devices)
    near_devices = sorted({d.numa_node for d in devices if d.numa_node is not None})
    known = machine.numa_nodes or [NumaNode(id=id_) for id_ in near_devices if not machine.cpus]
    nodes: dict[int | None, NumaNode | None] = {node.id: node for node in known}

    def home(id_: int | None) -> int | None:
        return id_ if id_ in nodes else None

    boxes, empty, node_of = [], [], cpu_nodes(machine)
    sized = any(_bytes(node) for node in machine.numa_nodes)
    for id_, node in [*nodes.items(), (None, None)]:
        cpus = [c for c in machine.cpus if id_ == home(node_of[c.id])]
        near = [device for device in devices if id_ == home(device.numa_node)]
        if cpus or near or (node and (_bytes(node) or not sized)):
            boxes.append(_box(node, cpus, near, marks, "none" if sized else "unknown"))
        elif node:
            empty.append(node.id)
    if empty:  # Some machines have dozens, set aside for GPU partitions or hot-plugged memory.
        boxes.append(Text(f"{numbered('NUMA node', empty)}: no CPUs, memory or devices"))
    heading = [_heading(machine)] if machine.cpus else []  # The device services do not tell it.
    return Group(*heading, *boxes, *_legend(machine, marks))


class _Marks:
    def __init__(
        self, holders: Mapping[int, str], reserved: Collection[int], devices: Iterable[DrawnDevice]
    ) -> None:
        self.holders = holders
        self.reserved = reserved
        names = [holders[cpu] for cpu in sorted(holders)]
        names += [holder for device in devices for holder in device.named_holders]
        self.letters = {
            name: Text(_letters(number), f"bold {COLOURS[number % len(COLOURS)]}")
            for number, name in enumerate(dict.fromkeys(names))
        }

    def cpu(self, cpu: Cpu) -> Text:
        text = f"{cpu.id}{'i' * cpu.isolated}{'r' * (cpu.id in self.reserved)}"
        if cpu.id not in self.holders:
            return Text(text, "dim" if cpu.id in self.reserved else "")
        letter = self.letters[self.holders[cpu.id]]
        return Text(text + letter.plain, letter.style)

    def device(self, device: DrawnDevice) -> Text:
        letters = (self.letters[name] for name in device.named_holders)
        text = Text(":").join([Text(printable(device.id)), *letters])
        if device.replicas > 1:
            text.append(f"({device.held}/{device.replicas} held)")
        elif device.holders and not device.named_holders:
            text.append(f"({len(device.holders)} holders)")
        text.append("(cordoned)" * device.cordoned, "yellow")
        text.append(f"({device.note})" * bool(device.note), "yellow")
        return text.append("" if device.healthy else "(unhealthy)", "bold red")


def _letters(number: int) -> str:
    """A, B, ... Z, AA, AB."""
    before, last = divmod(number, len(ascii_uppercase))
    return (_letters(before - 1) if before else "") + ascii_uppercase[last]


def _heading(machine: Machine) -> Text:
    counts = {
        "socket": len({cpu.socket for cpu in machine.cpus}),
        "NUMA node": len(machine.numa_nodes),
        "core": len({cpu.core for cpu in machine.cpus}),
        "CPU": len(machine.cpus),
    }
    figures = ", ".join(counted(count, noun) for noun, count in counts.items())
    name = printable(machine.cpu_model or machine.cpu_vendor)
    return Text(f"{name}: {figures}" if name else figures, "bold")


def _box(
    node: NumaNode | None,
    cpus: Sequence[Cpu],
    devices: Sequence[DrawnDevice],
    marks: _Marks,
    no_memory: str,
) -> RenderableType:
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="dim", overflow="fold")
    rows.add_column(overflow="fold")
    groups: dict[str, dict[int, list[Text]]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(cpus, key=lambda cpu: (cpu.socket, cpu.l3, cpu.efficiency, cpu.id)):
        cache = f", L3 {cpu.l3}" if cpu.HasField("l3") else ""
        label = f"socket {cpu.socket}{cache}{', efficiency' * cpu.efficiency}"
        groups[label][cpu.core].append(marks.cpu(cpu))
    for label, cores in groups.items():
        drawn = (Text.assemble("[", Text(",").join(threads), "]") for threads in cores.values())
        rows.add_row(label, Text(" ").join(drawn))
    if node and (cpus or _bytes(node) or not devices or no_memory != "unknown"):
        memory = _memory(node) if _bytes(node) else no_memory
        rows.add_row("memory", Text(memory + ("" if cpus else "; no CPUs")))
        if distances := _distances(node):
            rows.add_row("distance", Text(distances))
    for resource in dict.fromkeys(device.resource for device in devices):
        drawn = (marks.device(device) for device in devices if device.resource == resource)
        rows.add_row(Text(printable(resource)), Text("  ").join(drawn))
    title = Text(f"NUMA node {node.id}" if node else "no NUMA node", "bold")
    return Panel(rows, box.ROUNDED, title=title, title_align="left", width=MAX_WIDTH)


def _bytes(node: NumaNode) -> int:
    return sum(node.memory_capacity.values())


def _memory(node: NumaNode) -> str:
    sizes = dict(sorted(node.memory_capacity.items()))
    total = format_bytes(sizes.pop("memory", 0))
    pools = " and ".join(f"{format_bytes(n)} of {printable(name)}" for name, n in sizes.items())
    return f"{total}, with {pools}" if pools else total


def _distances(node: NumaNode) -> str:
    by_distance = defaultdict(list)
    for other, distance in node.distances.items():
        if other != node.id:
            by_distance[distance].append(other)
    return "; ".join(
        f"{distance} to {numbered('node', ids)}" for distance, ids in sorted(by_distance.items())
    )


def _legend(machine: Machine, marks: _Marks) -> Iterator[Text]:
    keys = ["[ ] a core and its CPUs"] * bool(machine.cpus)
    keys += ["r reserved"] * bool(marks.reserved)
    keys += ["i isolated"] * any(cpu.isolated for cpu in machine.cpus)
    keys += [f"offline: {format_cpulist(machine.offline_cpus)}"] * bool(machine.offline_cpus)
    if keys:
        yield Text("   ".join(keys), "dim")
    if marks.letters:
        entries = (
            Text.assemble(mark, f" {printable(name)}") for name, mark in marks.letters.items()
        )
        yield Text("   ").join(entries)
