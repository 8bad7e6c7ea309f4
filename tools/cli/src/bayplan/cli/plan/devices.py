"""The free devices of a simulated node, and what its NUMA nodes can still give to claims."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from bayplan.cli.workloads.manifests import Claim, DeviceRequest
from bayplan.placement import NumaGrant
from bayplan.placement.device_choice import order_numa_nodes
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.request import CPU
from bayplan.placement.wording import size_of

Place = int | None
"""A NUMA node, or None for a device that is on no particular one."""


class LackError(Exception):
    """The message says what the node lacks, with figures."""


@dataclass(frozen=True)
class GivenDevice:
    resource: str
    id: str
    numa_node: Place


@dataclass
class Share:
    """What one request of a claim was given."""

    devices: list[GivenDevice] = field(default_factory=list)
    grants: list[NumaGrant] = field(default_factory=list)

    @property
    def numa_nodes(self) -> set[Place]:
        return {d.numa_node for d in self.devices} | {g.numa_node for g in self.grants}


class FreeDevices:
    """Taking costs the same however many devices there are, and can be undone."""

    def __init__(
        self,
        devices: Iterable[tuple[GivenDevice, int]],
        classes: Mapping[str, str],
        offers: Sequence[NumaGrant] = (),
        cpu_step: int = 1,
    ) -> None:
        """Each device comes with its free replicas.

        `classes` names the resource behind each DeviceClass, and behind its extendedResourceName.
        """
        self.classes = classes
        self._cpu_step = cpu_step
        self._queues: dict[tuple[str, Place], deque[GivenDevice]] = {}
        self._replicas: Counter[GivenDevice] = Counter()
        self._free: dict[str, Counter[Place]] = {}
        self._undo: list[Callable[[], None]] = []
        for device, replicas in devices:
            self._free.setdefault(device.resource, Counter())[device.numa_node] += replicas
            if replicas and device not in self._replicas:
                self._queues.setdefault((device.resource, device.numa_node), deque()).append(device)
            self._replicas.update({device: replicas} if replicas else {})
        self._claimable = {
            offer.numa_node: Counter({CPU: offer.cpus, **offer.memory}) for offer in offers
        }

    def free(self, resource: str) -> Mapping[Place, int]:
        return self._free.get(resource, {})

    def spares(self, resource: str, most: int) -> Iterator[GivenDevice]:
        """Up to `most` free devices on each NUMA node."""
        for place in self.free(resource):
            queue = self._queues.get((resource, place), ())
            yield from (device for device, _ in zip(queue, range(most), strict=False))

    @contextmanager
    def trying(self) -> Iterator[Callable[[], None]]:
        """What is taken inside goes back on a LackError, or when the function given is called."""
        mark = len(self._undo)

        def give_back() -> None:
            while len(self._undo) > mark:
                self._undo.pop()()

        try:
            yield give_back
        except LackError:
            give_back()
            raise

    def take(
        self,
        resource: str,
        count: int,
        *,
        free_cpus: Mapping[int, int] | None = None,
        within: Collection[Place] | None = None,
    ) -> list[GivenDevice]:
        """With `free_cpus`, as the device plugin prefers; without, first fit, as DRA does."""
        free = {p: n for p, n in self.free(resource).items() if within is None or p in within}
        if (total := sum(free.values())) < count:
            where = "the machine has" if within is None else "it has"
            raise LackError(f"needs {count} of {resource}; {where} {total} free")
        if free_cpus is None:
            order = sorted(free, key=lambda place: -min(free[place], count))
        else:
            order = order_numa_nodes(free, count, free_cpus)
        taken: list[GivenDevice] = []
        for place in order:
            taken += [
                self._take_one(resource, place) for _ in range(min(free[place], count - len(taken)))
            ]
        return taken

    def _take_one(self, resource: str, place: Place) -> GivenDevice:
        """Devices take turns, so that replicas of different ones are given first."""
        queue = self._queues[resource, place]
        device = queue.popleft()
        self._replicas[device] -= 1
        self._free[resource][place] -= 1
        if self._replicas[device]:
            queue.append(device)

        def undo() -> None:
            if self._replicas[device]:
                queue.pop()
            queue.appendleft(device)
            self._replicas[device] += 1
            self._free[resource][place] += 1

        self._undo.append(undo)
        return device

    def allocate(self, claim: Claim, limits: Sequence[NumaGrant]) -> dict[str, Share]:
        """As the scheduler would: the first NUMA node that fits each set of matched requests.

        The result is by the name of the choice that was met. `limits` is what is really free of
        each NUMA node, which is less than the offer where pods hold CPUs without a claim.
        """
        requests = claim.requests or {}
        room = {each.numa_node: {CPU: each.cpus, **each.memory} for each in limits}
        known = {c.class_name for choices in requests.values() for c in choices}
        places = {p for name in known for p in self.free(self.classes.get(name, ""))}
        numa_nodes = sorted(p for p in places | self._claimable.keys() if p is not None)
        shares: dict[str, Share] = {}

        def allowed(name: str, nodes: Collection[Place] | None) -> Collection[Place] | None:
            rivals = {other for group in claim.apart if name in group for other in group}
            if not rivals:
                return nodes
            used = (share for key, share in shares.items() if key.partition("/")[0] in rivals)
            return set(numa_nodes if nodes is None else nodes).difference(
                *(s.numa_nodes for s in used)
            )

        def meet(names: Iterable[str], nodes: Collection[Place] | None) -> None:
            met = {}
            with self.trying():
                for name in names:
                    choice, share = self._first_available(
                        requests[name], allowed(name, nodes), room
                    )
                    met[choice] = share
            shares.update(met)

        groups = _joined(claim.together)
        for group in groups:
            lacks = []
            for node in numa_nodes:
                try:
                    meet((name for name in requests if name in group), [node])
                    break
                except LackError as error:
                    lacks.append(f"on NUMA node {node}, {error}")
            else:
                shown = "; ".join(lacks[:8]) or "none of its devices is on a NUMA node"
                raise LackError(f"claim {claim.source} fits on no one NUMA node: {shown}")
        for name in requests:
            if not any(name in group for group in groups):
                meet([name], None)
        return shares

    def _first_available(
        self,
        choices: Sequence[DeviceRequest],
        nodes: Collection[Place] | None,
        room: Mapping[int, Mapping[str, int]],
    ) -> tuple[str, Share]:
        lacks = []
        for choice in choices:
            try:
                with self.trying():
                    return choice.name, self._meet(choice, nodes, room)
            except LackError as error:
                lacks.append(str(error))
        raise LackError("; or ".join(lacks))

    def _meet(
        self,
        request: DeviceRequest,
        nodes: Collection[Place] | None,
        room: Mapping[int, Mapping[str, int]],
    ) -> Share:
        if request.class_name == CLAIMS_DRIVER:
            return Share(grants=self._grant(request, nodes, room))
        if request.admin_access or not (resource := self.classes.get(request.class_name)):
            return Share()
        count = (
            max(sum(self.free(resource).values()), 1) if request.count is None else request.count
        )
        return Share(self.take(resource, count * request.capacity.get("replicas", 1), within=nodes))

    def _grant(
        self,
        request: DeviceRequest,
        nodes: Collection[Place] | None,
        room: Mapping[int, Mapping[str, int]],
    ) -> list[NumaGrant]:
        """Each NUMA node is one device, so a count of two asks for the amounts on two nodes."""
        step = self._cpu_step
        memory = {name: size for name, size in request.capacity.items() if name != CPU and size}
        cpus = max(-(-request.capacity.get(CPU, 0) // step), 1) * step
        amounts = {CPU: cpus, **memory}
        grants: list[NumaGrant] = []
        lacks = []
        wanted = len(self._claimable) if request.count is None else request.count
        for node, left in self._claimable.items():
            if len(grants) < wanted and (nodes is None or node in nodes):
                free = {name: min(left[name], room.get(node, {}).get(name, 0)) for name in amounts}
                if short := next((name for name in amounts if free[name] < amounts[name]), None):
                    where = "it" if nodes and len(nodes) == 1 else f"NUMA node {node}"
                    has = size_of(short, free[short]).split()[0]
                    lacks.append(f"needs {size_of(short, amounts[short])}; {where} has {has} free")
                    continue
                grants.append(NumaGrant(node, cpus, memory))
                left.subtract(amounts)
                self._undo.append(partial(left.update, amounts))
        if len(grants) < wanted:
            too_few = f"needs CPUs on {wanted} more NUMA nodes than are left"
            raise LackError("; ".join(lacks[:8]) or too_few)
        return grants


def _joined(groups: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    """Sets that share a request must all be on one NUMA node."""
    joined: list[frozenset[str]] = []
    for group in filter(None, groups):
        overlapping = [other for other in joined if other & group]
        joined = [other for other in joined if not other & group] + [group.union(*overlapping)]
    return joined
