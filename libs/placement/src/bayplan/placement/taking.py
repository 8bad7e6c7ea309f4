"""Takes a container's CPUs and memory, once its NUMA nodes have been chosen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.choice import Choice, Chooser
from bayplan.placement.cpus import take_reusing, whole_cores
from bayplan.placement.decision import Alternative, MemoryShare
from bayplan.placement.request import CPU, ContainerRequest, Nodes
from bayplan.placement.search import Amount, Search
from bayplan.placement.settings import CpuOption, Settings


class RefusedError(Exception):
    """One container does not fit. `Attempt` turns this into the pod's decision."""

    def __init__(self, *reasons: str, alternatives: tuple[Alternative, ...] = ()) -> None:
        self.reasons = reasons
        self.alternatives = alternatives


@dataclass(eq=False)
class Taker:
    """Picks the CPUs, and the bytes on each node, that serve a container on its chosen nodes."""

    machine: Machine
    settings: Settings
    search: Search
    chooser: Chooser

    def __post_init__(self) -> None:
        self._full_cores = CpuOption.FULL_CORES in self.settings.cpu_options

    def cpus(
        self,
        container: ContainerRequest,
        choice: Choice,
        available: frozenset[int],
        reusable: frozenset[int],
    ) -> frozenset[int]:
        """From the chosen nodes first, then from the others, and last those that are in none."""
        count, options = container.cpus, self.settings.cpu_options
        near = self._cpus_on(choice.alignment.nodes_of(CPU))
        stray = self.machine.node_cpus.get(None, frozenset())
        pools = [near, available - near - stray, stray]
        # A container that is resized stays on its CPUs, and equal shares are the operator's choice.
        most = near & self._cpus_on(
            self.chooser.nodes_with_most(container.devices or choice.beside)
        )
        spread = CpuOption.ACROSS_NUMA in options and len(most & available) < count
        if not (container.current_cpus or spread):
            pools.insert(0, most)
        taken: frozenset[int] = frozenset()
        for each in pools:
            pool = each & available - taken
            if wanted := min(count - len(taken), len(pool)):
                taken |= take_reusing(self.machine, pool, wanted, options, reusable & pool)
        if self.whole(taken) != taken:
            raise RefusedError(
                f"needs {wording.size_of(CPU, count)}",
                f"{CpuOption.FULL_CORES} gives whole cores, and no free ones add up to that",
            )
        return taken

    def memory(
        self, amounts: Sequence[Amount], cpu_nodes: Nodes, chosen: Nodes
    ) -> tuple[tuple[int, ...], tuple[MemoryShare, ...]]:
        """On the chosen nodes and those of the CPUs, and on as few more as it takes."""
        if not amounts:
            return (), ()
        search = self.search
        nodes = cpu_nodes | chosen & search.usable
        if any(amount.on(nodes) < amount.need for amount in amounts):
            width = search.narrowest_width(amounts, nodes) or len(search.usable)
            nodes = search.best(amounts, width, nodes, search.usable) or search.usable
        # The kernel gives a process pages from its own node first, so the account does too.
        order = sorted(nodes, key=lambda node: (node not in cpu_nodes, node))
        shares = []
        for amount in amounts:
            left = amount.need
            for node in order:
                if size := min(left, amount.on([node])):
                    shares.append(MemoryShare(amount.name, node, size))
                    left -= size
        return self.with_memory(nodes), tuple(shares)

    def whole(self, cpus: frozenset[int]) -> frozenset[int]:
        """Under full-pcpus-only, those of the CPUs that make whole cores; otherwise all of them."""
        return whole_cores(self.machine, cpus) if self._full_cores else cpus

    def with_memory(self, nodes: Nodes) -> tuple[int, ...]:
        return tuple(n.id for n in self.machine.numa_nodes if n.memory_bytes and n.id in nodes)

    def _cpus_on(self, nodes: Nodes) -> frozenset[int]:
        return frozenset[int]().union(*(self.machine.node_cpus.get(node, ()) for node in nodes))

    def nodes_of(self, cpus: Iterable[int]) -> Nodes:
        return self.search.usable & {self.machine.cpu_by_id[cpu].numa_node for cpu in cpus}
