"""A cluster's devices and claims, and the questions that can be asked of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from bayplan.common.kube.objects import Key
from bayplan.dra.claims import Request, ResourceClaim
from bayplan.dra.classes import EXTENDED_RESOURCES_SINCE, IMPLICIT_RESOURCE, DeviceClass
from bayplan.dra.selection import NodeSelector
from bayplan.dra.slices import Device, Pool, amount_of
from bayplan.dra.snapshot import Snapshot
from bayplan.node.claims import claims_by_entry
from bayplan.placement.grants import CLAIMS_DRIVER, resource_name
from bayplan.placement.request import CPU
from bayplan.scheduling import filters
from bayplan.scheduling.diagnosis import Diagnosis
from bayplan.scheduling.inputs import NewPod, Node
from bayplan.scheduling.search import MAX_RESULTS, GiveUpError, Option, Search
from bayplan.scheduling.selectors import Selectors, quoted, what_they_have
from bayplan.scheduling.usage import Usage
from bayplan.scheduling.verdict import Lack, Pick, UndecidedError, Verdict

STEPS_EACH = 50_000
STEPS_SPARE = 1_000_000
"""Each search may look at so many devices, and all searches together at so many more."""
MOST_DEAD_ENDS = 100_000
"""The scheduler gives a node 10 s, and needs 0.4 s for so many among 40 devices, 1 s among 120."""
MOST_FREE = 1 << 14
"""Where counting stops, for a device that any number of claims may share."""
EXTENDED = "for its limits"
"""Stands for the one claim that the scheduler makes for a pod's extended resources."""
_LIMIT = f"Kubernetes allows {MAX_RESULTS} in one claim"


class Scheduler:
    """Answers as kube-scheduler would. Only `bind` changes what it holds to be allocated."""

    def __init__(self, snapshot: Snapshot, selectors: Selectors | None = None) -> None:
        """Schedulers of the same devices can share `selectors`, and so their answers."""
        self.snapshot = snapshot
        self.usage = Usage(snapshot.pools)
        self._diagnosis = Diagnosis(self.usage, snapshot.pools)
        self._selectors = selectors or Selectors()
        self._spare_steps = STEPS_SPARE
        self._near: dict[str, set[int]] = defaultdict(set)
        """Positions of pools, by the node that their devices name; "" for those that name none."""
        for position, pool in enumerate(snapshot.pools):
            for device in pool.devices:
                self._near[device.node_name].add(position)
        self._allocated: dict[Key, tuple[NodeSelector | None, Sequence[Pick], bool]] = {}
        devices = {device.id: device for device in snapshot.devices}
        for claim in snapshot.claims:
            picks, holders = [], [*map(str, claim.pods)] or [f"claim {claim.ref}"]
            for result in (each for each in claim.results if each.device_id in devices):
                takes = {name: amount_of(each) for name, each in result.consumed_capacity.items()}
                device = devices[result.device_id]
                picks.append(Pick(result.request, device, takes, bool(result.admin_access)))
                self.usage.hold(picks[-1], holders, whole=not result.share_id)
            if allocation := claim.status.allocation:
                self._allocated[claim.key] = allocation.node_selector, picks, bool(claim.pods)

    @cached_property
    def idle(self) -> "Scheduler":
        """Answers for the same cluster with nothing held."""
        return Scheduler(self.snapshot.emptied())

    def fit(self, new: NewPod, node: Node) -> Verdict:
        by_dra = {name: found for name in new.requests if (found := self.class_for(name, node))}
        counted = {name: each for name, each in new.requests.items() if name not in by_dra}
        doubts = [*node.doubts, *filters.unchecked(new.rules)]
        unnamed = [name for name in counted if "/" in name and not node.allocatable.get(name)]
        hidden = set(self.snapshot.unreadable if new.claims or by_dra or unnamed else ())
        doubts += [f"you may not list {', '.join(sorted(hidden))}"] * bool(hidden)
        if "deviceclasses" in hidden:
            counted = {name: each for name, each in counted.items() if name not in unnamed}
        if new.claims and self.snapshot.minor == 30:
            doubts.append("the claims of Kubernetes 1.30 have another form, which is not read here")
        if new.claims and not by_dra:
            doubts += [
                f"Kubernetes 1.37.2 fails to bind a pod that has claims and asks a device plugin "
                f"for {each.extended_resource}, while that is DeviceClass {each.name}'s name too"
                for each in self.snapshot.classes.values()
                if each.extended_resource in counted
            ]
        lacks = [Lack("node", each) for each in filters.objections(new.rules, node)]
        lacks += filters.shortages(counted, node)
        allocations = None
        try:
            if not hidden & {"deviceclasses", "resourceslices"}:
                allocations = self._allocate(new, node, by_dra, lacks)
        except GiveUpError as error:
            lacks.append(Lack("error", str(error), by_dra=True))
        except UndecidedError as error:
            doubts.append(str(error))
        return Verdict(lacks, doubts, None if lacks else allocations)

    def bind(self, new: NewPod, node: Node, verdict: Verdict) -> None:
        """From now on the pod holds what the verdict gives it."""
        name, shared = "/".join(new.pod.key), self._shared(new)
        allocations = verdict.allocations or {}
        node.pods.append((name, {r: n for r, n in new.requests.items() if r not in allocations}))
        for entry, picks in allocations.items():
            if shared.get(entry) not in self._allocated:
                for pick in picks:
                    self.usage.hold(pick, [name])
                if entry in shared:
                    local = any(p.device.node_name or p.device.node_selector for p in picks)
                    where = NodeSelector.of_node(node.name) if local else None
                    self._allocated[shared[entry]] = where, picks, True

    def is_in_use(self, new: NewPod, entry: str) -> bool:
        """Whether another pod has the claim behind this entry."""
        found = self._allocated.get(self._shared(new).get(entry, Key("", "")))
        return bool(found and found[2])

    def class_for(self, resource: str, node: Node) -> DeviceClass | None:
        """The class through which DRA serves an extended resource on this node, if it does."""
        classes, minor = self.snapshot.classes, self.snapshot.minor
        # Kubernetes 1.34 leaves it to a device plugin wherever the Node has the key at all.
        if node.allocatable.get(resource) or (minor == 34 and resource in node.allocatable):
            return None
        if not resource.startswith(IMPLICIT_RESOURCE):
            return next((c for c in classes.values() if c.extended_resource == resource), None)
        is_on = minor >= EXTENDED_RESOURCES_SINCE or any(
            each.extended_resource for each in classes.values()
        )
        return classes.get(resource.removeprefix(IMPLICIT_RESOURCE)) if is_on else None

    def devices_on(self, node: Node) -> list[Device]:
        pools = (pool for pool in self._pools_on(node) if not pool.fault)
        return [d for pool in pools for d in pool.devices if d.is_on(node.name, node.labels)]

    def free_devices(self, node: Node, class_name: str) -> list[Device]:
        """What claims for one device of the class would get, one after another, until one failed.

        Raises UndecidedError if the class's selectors cannot be tried here.
        """
        option = self._option("", Request(device_class_name=class_name), ResourceClaim(), node)
        picks: list[Pick] = []
        for device, takes in option.takes.items():
            while len(picks) < MOST_FREE and option.can_have(device, self.usage):
                picks.append(Pick("", device, takes))
                self.usage.add(picks[-1])
        for pick in picks:
            self.usage.add(pick, -1)
        return [pick.device for pick in picks]

    def by_numa_node(self, node: Node, requests: Sequence[Request]) -> Counter[tuple[int, str]]:
        """What is free for the requests, by NUMA node and name: CPUs and memory, or devices."""
        free: Counter[tuple[int, str]] = Counter()
        for request in requests:
            option = self._option("", request, ResourceClaim(), node)
            for device in option.devices:
                if (numa := device.numa_node) is not None and device.id.driver == CLAIMS_DRIVER:
                    for name in (each for each in (CPU, *option.asked) if each in device.capacity):
                        free[numa, resource_name(name)] = int(self.usage.left(device, name))
                elif numa is not None and (numa, option.label) not in free:
                    near = (each for each in option.devices if each.numa_node == numa)
                    usable = (each for each in near if option.can_have(each, self.usage))
                    free[numa, option.label] = self.usage.at_most(usable)
        return free

    def _pools_on(self, node: Node) -> list[Pool]:
        near = (self.snapshot.pools[n] for n in sorted(self._near[node.name] | self._near[""]))
        return [pool for pool in near if any(d.is_on(node.name, node.labels) for d in pool.devices)]

    def _shared(self, new: NewPod) -> dict[str, Key]:
        """By entry, the claims that have a name of their own, which other pods may use too."""
        namespace = new.pod.metadata.namespace
        return {entry: Key(namespace, name) for entry, name in claims_by_entry(new.pod).items()}

    def _allocate(
        self, new: NewPod, node: Node, by_dra: Mapping[str, DeviceClass], lacks: list[Lack]
    ) -> dict[str, Sequence[Pick]]:
        """Adds to `lacks` what is in the way."""
        found: dict[str, Sequence[Pick]] = {}
        shared, claims = self._shared(new), dict[str, ResourceClaim]()
        for entry, claim in new.claims.items():
            if (key := shared.get(entry)) and key in self._allocated:
                where, found[entry], reserved = self._allocated[key]
                if where and not where.selects(node.name, node.labels):
                    if not reserved:
                        raise UndecidedError(f"the scheduler may move claim {key.name} here")
                    lacks.append(Lack("node", f"claim {key.name} is in use on another node"))
            elif not claim:
                lacks.append(Lack("claim", _absence(new, entry, key)))
            elif key and key in map(shared.get, claims):
                raise UndecidedError(
                    f"it lists claim {key.name} twice, which the scheduler adds up"
                )
            else:
                claims[entry] = claim
        if by_dra:
            claims[EXTENDED] = _claim_for_limits(new, by_dra)
        names = {entry: claim.metadata.name or entry for entry, claim in claims.items()}
        if faults := [f for entry, c in claims.items() for f in self._faults(names[entry], c)]:
            lacks += faults
            return {}
        requests = [
            [self._option(entry, request, claim, node) for request in choices]
            for entry, claim in claims.items()
            for choices in claim.requests
        ]
        if requests:
            lacks += self._evident(requests, node)
        picked = defaultdict(list)
        for option, pick in () if lacks else self._search(requests, names, lacks):
            picked[pick.request if option.claim == EXTENDED else option.claim].append(pick)
        return found | picked

    def _faults(self, name: str, claim: ResourceClaim) -> Iterator[Lack]:
        """What is wrong with a claim on any node."""
        for wanted in dict.fromkeys(each.device_class_name for each in claim.choices):
            if wanted not in self.snapshot.classes:
                yield Lack("class", f"DeviceClass {wanted} does not exist", wanted)
        least = sum(min(0 if r.wants_all else r.count for r in each) for each in claim.requests)
        if least > MAX_RESULTS:
            message = f"the claim {name} asks for {least} devices, and {_LIMIT}"
            yield Lack("claim", message, needed=least, total=MAX_RESULTS)

    def _option(self, entry: str, request: Request, claim: ResourceClaim, node: Node) -> Option:
        found = self.snapshot.classes[request.device_class_name]
        expressions = (*found.selectors, *request.expressions)
        answers = {d: self._selectors.select(expressions, d) for d in self.devices_on(node)}
        label = found.resource or found.extended_resource or f"class {found.name}"
        return Option(
            claim=entry,
            request=request,
            constraints=[c for c in claim.spec.devices.constraints if c.covers(request.name)],
            label=f"{label} (as selected)" if request.selectors else label,
            devices=[device for device, answer in answers.items() if answer is not False],
            broken=frozenset(device for device, answer in answers.items() if answer is None),
        )

    def _evident(self, requests: Sequence[Sequence[Option]], node: Node) -> list[Lack]:
        faults = [pool.fault for pool in self._pools_on(node) if pool.fault]
        for option in (each for options in requests for each in options if each.request.wants_all):
            if faults or option.broken:
                cause = faults[0] if faults else "a selector reads an attribute that one lacks"
                raise GiveUpError(f"it asks for all of {option.label}, and {cause}")
        for [only] in (each for each in requests if len(each) == 1 and each[0].request.wants_all):
            if (count := len(only.everything)) > MAX_RESULTS:
                raise GiveUpError(f"it asks for all {count} of {only.label}, and {_LIMIT}")
        in_vain = [each for each in requests if not any(option.takes for option in each)]
        mismatches = [lack for each in in_vain for o in each if (lack := self._mismatch(o, node))]
        lacks = mismatches or self._diagnosis.evident(requests)
        for option in (o for each in requests for o in each if o.broken and not mismatches):
            faults.append(option.error_on(next(d for d in option.devices if d in option.broken)))
        return [replace(each, notes=faults) for each in lacks]

    def _mismatch(self, option: Option, node: Node) -> Lack | None:
        """The request's selector that leaves none of its class's devices."""
        select, found = (
            self._selectors.select,
            self.snapshot.classes[option.request.device_class_name],
        )
        devices = [device for device in self.devices_on(node) if select(found.selectors, device)]
        for expression in option.request.expressions if devices else ():
            if not (kept := [device for device in devices if select([expression], device)]):
                cause = f"the selector {quoted(expression)} matches no device of class {found.name}"
                message = "; ".join([cause, *what_they_have(expression, devices)])
                return Lack("selector", message, option.label, by_dra=True)
            devices = kept
        return None

    def _search(
        self, requests: Sequence[Sequence[Option]], names: dict[str, str], lacks: list[Lack]
    ) -> Sequence[tuple[Option, Pick]]:
        search = Search(requests, self.usage, STEPS_EACH + self._spare_steps)
        try:
            picks = search.run()
        finally:
            self._spare_steps = max(min(self._spare_steps, search.steps), 0)
        if picks is None:
            lacks.append(self._diagnosis.after_search(requests, names))
        elif search.dead_ends > MOST_DEAD_ENDS:
            raise UndecidedError(
                "the scheduler may time out before it finds these devices; put the claim's "
                "choosiest request first"
            )
        return picks or ()


def _absence(new: NewPod, entry: str, key: Key | None) -> str:
    if key:
        return f"ResourceClaim {key.name} does not exist"
    entries = (each for each in new.pod.spec.resource_claims if each.name == entry)
    template = next((each.resource_claim_template_name for each in entries), entry)
    return f"ResourceClaimTemplate {template} does not exist"


def _claim_for_limits(new: NewPod, by_dra: Mapping[str, DeviceClass]) -> ResourceClaim:
    """A request for each lasting container, and one for what init containers need beyond those."""
    counts = [
        (name, int(amount_of(container.resources.requested.get(name, 0))))
        for container in new.pod.lasting_containers
        for name in sorted(by_dra)
    ]
    for name in sorted(by_dra):
        counts.append((name, int(new.requests[name]) - sum(n for of, n in counts if of == name)))
    requests = [
        {"name": of, "deviceClassName": by_dra[of].name, "count": n} for of, n in counts if n
    ]
    return ResourceClaim.of({"devices": {"requests": requests}})
