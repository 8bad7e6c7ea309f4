"""Seeded random machines of up to 8 nodes, planned both by the library and by exhaustion."""

import random
from collections import Counter

import pytest

from bayplan.placement import (
    ContainerRequest,
    DeviceLocality,
    Hint,
    Holdings,
    MemoryShare,
    PodRequest,
    Policy,
    Settings,
    plan_pod,
)
from bayplan.placement.alignment import align
from bayplan.placement.cpus import even_shares
from bayplan.placement.search import Amount, Demand, Search
from testkit import exhaustive
from testkit.exhaustive import mask_of
from testkit.machines import uniform_machine

POLICIES = [policy for policy in Policy if policy is not Policy.NONE]
CASES_BY_NODE_COUNT = {1: 30, 2: 150, 3: 300, 4: 300, 5: 150, 6: 50, 7: 16, 8: 8}
CORES, MEMORY, HUGE = 6, 12, 4


class Case:
    def __init__(self, node_count, seed):
        self.random = draw = random.Random(f"{node_count}/{seed}")
        self.nodes = sorted(draw.sample(range(80), node_count))
        table = {(a, b): draw.choice([12, 20, 32]) for a in self.nodes for b in self.nodes}
        self.distance = draw.choice([None, lambda a, b: 10 if a == b else table[a, b]])
        self.machine = uniform_machine(
            self.nodes,
            CORES,
            memory=MEMORY + HUGE,
            huge_pages={"hugepages-2Mi": HUGE},
            distance=self.distance,
        )
        sizes = {"cpu": CORES, "memory": MEMORY, "hugepages-2Mi": HUGE}
        self.capacity = {name: dict.fromkeys(self.nodes, size) for name, size in sizes.items()}
        self.free = {
            name: {node: draw.choice([size, draw.randint(0, size)]) for node in self.nodes}
            for name, size in sizes.items()
        }
        width = draw.choice([1, 1, 2, draw.randint(1, node_count)])
        self.needs = {
            name: draw.randint(draw.choice([0, width - 1]) * size + 1, width * size)
            for name, size in sizes.items()
            if draw.random() < (0.4 if name.startswith("huge") else 0.85)
        }

    def some_nodes(self):
        width = min(self.random.choice([1, 1, 2, 3, 5]), len(self.nodes))
        return frozenset(self.random.sample(self.nodes, width))

    def some_hints(self):
        draw = self.random
        hints = [
            Hint(None if draw.random() < 0.1 else self.some_nodes(), draw.random() < 0.7)
            for _ in range(draw.choice([0, 1, 2, 2, 3, 3, 4, 4, 5]))
        ]
        return None if draw.random() < 0.1 else hints

    def needs_by_resource(self):
        memory = {name: need for name, need in self.needs.items() if name != "cpu"}
        cpu = {"cpu": self.needs["cpu"]} if "cpu" in self.needs else {}
        return {name: needs for name, needs in (("cpu", cpu), ("memory", memory)) if needs}

    def expected(self, policy, listed, include=(), **options):
        """(admitted, {resource: hint})."""
        built_in = {
            name: exhaustive.list_hints(
                self.nodes, needs, self.free, self.capacity, include if name == "cpu" else ()
            )
            for name, needs in self.needs_by_resource().items()
        }
        others = {
            name: hints and [(mask_of(hint.nodes), hint.preferred) for hint in hints]
            for name, hints in listed.items()
        }
        if policy is Policy.NUMERIC:
            hints = exhaustive.merge_numeric(built_in | others, self.distance)
            return hints is not None, hints or {}
        lists = list(built_in.values()), list(others.values())
        hint = exhaustive.merge(policy, self.nodes, *lists, self.distance, **options)
        return hint[1] or policy is Policy.BEST_EFFORT, dict.fromkeys(built_in | others, hint)


@pytest.mark.parametrize("node_count", CASES_BY_NODE_COUNT)
def test_every_policy_merges_as_exhaustion_does(node_count):
    verdicts = Counter()
    for seed in range(CASES_BY_NODE_COUNT[node_count]):
        case = Case(node_count, seed)
        draw, resources = case.random, case.needs_by_resource()
        names = ["a/a", "b/b", *({"cpu", "memory"} - resources.keys())]
        plugins = draw.sample(sorted(names), draw.choice([0, 1, 1, 2 if node_count < 7 else 0]))
        listed = {name: case.some_hints() for name in plugins}
        include = case.some_nodes() if draw.random() < 0.15 else frozenset()
        search = Search(case.machine, prefer_closest=bool(case.distance))
        demands = [
            Demand(
                resource,
                tuple(Amount(name, need, case.free[name]) for name, need in needs.items()),
                search.narrowest_width([Amount(n, v, case.capacity[n]) for n, v in needs.items()]),
                include if resource == "cpu" else frozenset(),
            )
            for resource, needs in resources.items()
        ]
        for policy in POLICIES:
            found = align(policy, listed, demands, search)
            hints = {name: (mask_of(h.nodes), h.preferred) for name, h in found.hints.items()}
            assert (found.admitted, hints) == case.expected(policy, listed, include), (seed, policy)
            verdicts[found.admitted] += 1
        assert not search.bounded
    assert verdicts[True]
    assert verdicts[False]


@pytest.mark.parametrize("node_count", CASES_BY_NODE_COUNT)
def test_whole_pods_land_where_exhaustion_says(node_count):
    for seed in range(CASES_BY_NODE_COUNT[node_count] // 2):
        case = Case(node_count, -seed)
        free, needs = case.free, case.needs
        if not needs or any(need >= sum(free[name].values()) for name, need in needs.items()):
            continue
        holdings = Holdings(
            frozenset(
                cpu
                for node in case.nodes
                for cpu in sorted(case.machine.node_cpus[node])[free["cpu"][node] :]
            ),
            tuple(
                MemoryShare(name, node, case.capacity[name][node] - free[name][node])
                for name in ("memory", "hugepages-2Mi")
                for node in case.nodes
            ),
        )
        beside = case.some_nodes() if case.random.random() < 0.5 else frozenset()
        container = ContainerRequest(
            name="main",
            cpus=needs.get("cpu", 0),
            memory=case.needs_by_resource().get("memory", {}),
            devices=tuple(DeviceLocality("a/gpu", (node,)) for node in beside),
        )
        listed = {"devices": [Hint(beside, True)]} if beside else {}
        for policy in POLICIES:
            settings = Settings(
                topology_policy=policy,
                reserved_cpus=frozenset(),
                prefer_closest_numa_nodes=bool(case.distance),
            )
            decision = plan_pod(
                case.machine, holdings, PodRequest(containers=(container,)), settings
            )
            admitted, hints = case.expected(policy, listed)
            assert decision.admitted == admitted, (seed, policy, decision.reason)
            if not admitted:
                continue
            [placed] = decision.containers
            mask, preferred = next(iter(hints.values()))
            nodes = exhaustive.nodes_of(mask) or set(case.nodes)
            near = [cpu for cpu in placed.cpus if case.machine.cpu_by_id[cpu].numa_node in nodes]
            assert len(placed.cpus) == container.cpus
            assert len(near) == min(container.cpus, sum(free["cpu"][node] for node in nodes))
            assert holdings.cpus.isdisjoint(placed.cpus)
            assert all(share.bytes <= free[share.type][share.numa_node] for share in placed.memory)
            assert sum(share.bytes for share in placed.memory) == sum(container.memory.values())
            if container.memory:
                given = set(placed.memory_nodes)
                assert given == nodes if preferred else given >= nodes


def test_the_extra_tie_break_changes_no_verdict_width_or_preferred_set():
    ties_broken_otherwise = 0
    for seed in range(300):
        case = Case(4, seed)
        listed = {"a/a": case.some_hints()} if seed % 2 else {}
        ours = case.expected(Policy.BEST_EFFORT, listed)[1]
        kubelets = case.expected(Policy.BEST_EFFORT, listed, as_kubelet=True)[1]
        for (mask, preferred), (other, other_preferred) in zip(
            ours.values(), kubelets.values(), strict=True
        ):
            assert (mask.bit_count(), preferred) == (other.bit_count(), other_preferred)
            assert mask == other or not preferred
            ties_broken_otherwise += mask != other
    assert ties_broken_otherwise


def test_cpus_are_distributed_as_exhaustion_does():
    draw = random.Random(1)
    for _ in range(1500):
        sizes = [draw.randint(1, 12) for _ in range(draw.randint(1, 6))]
        free = dict(enumerate(sorted(sizes) if draw.random() < 0.5 else sizes))
        group = draw.choice([1, 2])
        count = max(draw.randint(1, sum(sizes)) // group, 1) * group
        shares = even_shares(free, count, group)
        found = sum(map(Counter, shares), Counter()) if shares else None
        assert found == exhaustive.distribute(free, count, group), (free, count, group)
