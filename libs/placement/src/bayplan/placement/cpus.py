"""Which of the available CPUs a container gets, in kubelet's order."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter

from bayplan.hardware.topology import Cpu, Level, Machine
from bayplan.placement.settings import CpuOption

Groups = Mapping[int | None, frozenset[int]]


def take_cpus(
    machine: Machine, available: frozenset[int], count: int, options: Collection[CpuOption]
) -> frozenset[int]:
    if count > len(available):
        raise ValueError(f"cannot take {count} of {len(available)} CPUs")
    if count in (0, len(available)):
        return available if count else frozenset()
    if CpuOption.ACROSS_NUMA in options:
        group = threads_per_core(machine) if CpuOption.FULL_CORES in options else 1
        order = _Taker(machine, available, count).in_order("numa_node")
        free = {node: len(machine.node_cpus[node] & available) for node in order}
        if shares := even_shares(free, count, group):
            return _take_shares(machine, available, shares, group, options)
    return _take_packed(machine, available, count, options)


def take_reusing(
    machine: Machine,
    available: frozenset[int],
    count: int,
    options: Collection[CpuOption],
    reusable: frozenset[int],
) -> frozenset[int]:
    """As `take_cpus`, unless that would leave CPUs idle that the pod already holds."""
    taken = take_cpus(machine, available, count, options)
    most = min(count, len(reusable))
    if len(taken & reusable) == most:
        return taken
    reused = take_cpus(machine, reusable, most, options)
    return reused | take_cpus(machine, available - reused, count - most, options)


def threads_per_core(machine: Machine) -> int:
    """The threads of a core; of the smallest, where cores differ."""
    return min(map(len, machine.cores.values()))


def whole_cores(machine: Machine, cpus: frozenset[int]) -> frozenset[int]:
    """Those of the CPUs whose siblings are all among them."""
    return frozenset().union(*(core for core in machine.cores.values() if core <= cpus))


def even_shares(
    free: Mapping[int | None, int], count: int, group: int
) -> list[dict[int | None, int]]:
    """An equal share from each of the fewest nodes, and then the remainder. Empty if impossible.

    Kubelet tries every set of nodes for the one that leaves free CPUs most even. Those with the
    most free CPUs always do.
    """
    if count % group:
        return []
    for width in range(1, min(len(free), count // group) + 1):
        nodes = _freest(free, width)
        share = count // width // group * group
        left = {node: free[node] - share for node in nodes}
        remainder = count - share * width
        if min(left.values()) < 0 or sum(n // group for n in left.values()) * group < remainder:
            continue
        spare = {node: size for node, size in left.items() if size >= group}
        deals = (
            _deal({node: spare[node] for node in _freest(spare, size)}, remainder, group)
            for size in range(len(spare), 0, -1)
        )
        extra = min(
            (deal for deal in deals if deal.total() == remainder),
            key=lambda deal: sum((size - deal[node]) ** 2 for node, size in left.items()),
            default=Counter(),
        )
        return [dict.fromkeys(nodes, share), extra]
    return []


def _freest(free: Mapping[int | None, int], count: int) -> list[int | None]:
    """The `count` nodes with most free CPUs, in their given order, which also settles ties."""
    chosen = set(sorted(free, key=lambda node: -free[node])[:count])
    return [node for node in free if node in chosen]


def _deal(free: Mapping[int | None, int], count: int, group: int) -> Counter[int | None]:
    turns = range(group, count + 1, group)
    takers = [node for dealt in turns for node, size in free.items() if size >= dealt]
    return Counter(takers[: count // group] * group)


def _take_shares(
    machine: Machine,
    available: frozenset[int],
    shares: Sequence[Mapping[int | None, int]],
    group: int,
    options: Collection[CpuOption],
) -> frozenset[int]:
    equal, extra = shares
    # As in kubelet, the remainder goes a group at a time, which fills half-taken cores first.
    steps = [
        *equal.items(),
        *((n, group) for n, size in extra.items() for _ in range(size // group)),
    ]
    taken: frozenset[int] = frozenset()
    for node, count in steps:
        taken |= _take_packed(machine, machine.node_cpus[node] & available - taken, count, options)
    return taken


def _take_packed(
    machine: Machine, available: frozenset[int], count: int, options: Collection[CpuOption]
) -> frozenset[int]:
    taker = _Taker(machine, available, count)
    only_whole_cores = CpuOption.FULL_CORES in options
    for level in taker.levels:
        taker.take_whole(level)
    if CpuOption.ALIGN_BY_L3 in options:
        taker.take_by_cache(only_whole_cores)
    if CpuOption.ACROSS_CORES in options:
        taker.take_across_cores()
    else:
        taker.take_whole("core", largest_first=only_whole_cores)
        taker.take_single_cpus()
    return available - taker.free


class _Taker:
    """Takes from the fullest parts of the machine first, so that empty ones stay whole."""

    def __init__(self, machine: Machine, available: frozenset[int], need: int) -> None:
        self._machine = machine
        self.free = set(available)
        self._need = need
        self.levels: tuple[Level, Level] = (
            ("numa_node", "socket")
            if len(machine.sockets) >= len(machine.node_cpus)
            else ("socket", "numa_node")
        )
        self._groups: dict[Level, Groups] = {
            "socket": machine.sockets,
            "numa_node": machine.node_cpus,
            "l3": machine.l3_caches,
            "core": machine.cores,
        }

    def in_order(self, level: Level) -> list[int | None]:
        return list(dict.fromkeys(map(attrgetter(level), self._sorted_down_to(level))))

    def take_whole(self, level: Level, *, largest_first: bool = False) -> None:
        groups, need, free = self._groups[level], self._need, self.free
        if not need:
            return
        touched = {getattr(self._machine.cpu_by_id[id_], level) for id_ in free}
        whole = {key for key in touched if groups[key] <= free and len(groups[key]) <= need}
        keys = [key for key in self.in_order(level) if key in whole] if len(whole) > 1 else whole
        units = [groups[key] for key in keys]
        for unit in sorted(units, key=len, reverse=True) if largest_first else units:
            if len(unit) <= self._need:
                self._take(unit)

    def take_by_cache(self, only_whole_cores: bool) -> None:
        """Whole L3 caches, then all the rest from one cache if any has room."""
        machine = self._machine
        self.take_whole("l3")
        threads = max(map(len, machine.cores.values()))
        for cache in self.in_order("l3"):
            here = machine.l3_caches[cache] & self.free
            cores = sorted({machine.cpu_by_id[id_].core for id_ in here})
            wanted = cores[: -(-self._need // threads)]
            cpus = sorted(here.intersection(id_ for core in wanted for id_ in machine.cores[core]))
            if len(cpus) > self._need and self._need % 2 and not only_whole_cores:
                cpus.pop()
            if len(cpus) == self._need:
                self._take(cpus)
                return
        # Kubelet counts cores, so it misses a cache that has room only with its half-taken ones.
        for cache in self.in_order("l3") if self._need else ():
            if len(here := machine.l3_caches[cache] & self.free) >= self._need:
                options = [CpuOption.FULL_CORES] * only_whole_cores
                self._take(_take_packed(machine, here, self._need, options))
                return

    def take_across_cores(self) -> None:
        """Takes one thread of each core before any second thread, and otherwise goes by id."""
        machine = self._machine

        def thread_and_id(id_: int) -> tuple[int, int]:
            return sorted(machine.cores[machine.cpu_by_id[id_].core]).index(id_), id_

        for socket in self.in_order("socket"):
            self._take(sorted(machine.sockets[socket] & self.free, key=thread_and_id)[: self._need])

    def take_single_cpus(self) -> None:
        if self._need:
            self._take([cpu.id for cpu in self._sorted_down_to("core")[: self._need]])

    def _take(self, cpus: Collection[int]) -> None:
        self.free.difference_update(cpus)
        self._need -= len(cpus)

    def _sorted_down_to(self, level: Level) -> list[Cpu]:
        """The free CPUs, by (free CPUs, id) of each part that they are in, outermost first."""
        parent = "numa_node" if level == "l3" else level
        parents = self.levels[:1] if parent == self.levels[0] else self.levels
        cpus = [self._machine.cpu_by_id[id_] for id_ in self.free]
        # Speed comes before all else: older Arm kernels call each cluster of like cores a socket.
        columns: list[Iterable[int]] = [[cpu.efficiency for cpu in cpus]]
        for each in parents if level in parents else (*parents, level):
            parts = [-1 if part is None else part for part in map(attrgetter(each), cpus)]
            if len(set(parts)) > 1:
                columns += map(Counter(parts).__getitem__, parts), parts
        return [row[-1] for row in sorted(zip(*columns, self.free, cpus, strict=True))]
