"""The ledger's invariant, over seeded histories of a node with sticks, two doors and containers.

The model knows the truth: which numbers each container was started with. The doors know only what
they last saw: statuses come late or never, and at times neither holders nor cgroups are known.
The inventory is edited, so that sticks change door and resources overlap in either order.
"""

import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations, count
from types import SimpleNamespace

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.kube.objects import ContainerStatus, PodStatus
from bayplan.node import holder_containers
from bayplan.node.containers.cgroups import Container, Listing, PodCgroups
from bayplan.node.holder_containers import Holder, HolderContainers
from bayplan.node.ledger import rules
from bayplan.node.ledger.records import DeviceKey, Records, Use
from bayplan.node.ledger.rules import DoorView, settle

DOORS = ("device-plugin", "dra")
RESOURCES = ("a.io/first", "a.io/second")
STICKS = "ABC"
SLOTS = range(4)


@dataclass
class Pod:
    uid: str
    door: str
    key: DeviceKey
    pinned: str | None
    """The path that its container is given at every start, where there is no CDI."""
    running: dict
    """The ids of its containers by name: "main" has the device."""
    number: str | None = None
    """Of its main container, if that runs or has been created."""
    shown: dict = field(default_factory=dict)
    """`running`, as its status last had it."""


class Node:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.records, self.boot, self.ids = Records(), 0, (f"{n:012}" for n in count())
        self.slots = {}
        self.doors = {stick: self.chance.choice(DOORS) for stick in STICKS}
        self.matched_by = dict.fromkeys(STICKS, RESOURCES[:1])
        self.without_cdi = self.chance.random() < 0.3
        self.runtime = self.chance.choice(["cri-containerd", "crio"])
        self.open = {door: {} for door in DOORS}
        self.pods = []
        self.seen = Counter()
        self.listing, self.connected = Latest(None), Latest(True)
        self.witnesses = {door: HolderContainers(self, self) for door in DOORS}

    def running(self, uid, afresh=False):
        """As NodeContainers."""
        ids = (id_ for pod in self.pods if pod.uid == uid for id_ in pod.running.values())
        return [Container(id_, uid, f"/{self.runtime}-{id_}") for id_ in ids]

    def get(self, uid):
        """As NodePods."""
        shown = (each for pod in self.pods if pod.uid == uid for each in pod.shown.items())
        statuses = [ContainerStatus(name=n, container_id=f"x://{i}") for n, i in shown if n]
        return SimpleNamespace(is_mirror=False, status=PodStatus(container_statuses=statuses))

    def nodes(self):
        return {f"/dev/tty{slot}": f"c188:{slot}" for slot in self.slots.values()}

    def offer(self, key):
        slot = self.slots[key.id]
        path, number = frozenset([f"/dev/tty{slot}"]), frozenset([f"c188:{slot}"])
        pinned = path if self.is_pinned(self.doors[key.id]) else frozenset()
        return Use(*key, path, origin="o", pinned=pinned, numbers=number, boot=f"{self.boot}")

    def is_pinned(self, door):
        return self.without_cdi and door == "device-plugin"

    def settle(self, door, *, sure=False):
        def knows():
            return sure or self.chance.random() < 0.85

        sticks = [stick for stick in self.slots if self.doors[stick] == door]
        offers = [self.offer(DeviceKey(r, s)) for s in sticks for r in self.matched_by[s]]
        mine = [pod for pod in self.pods if pod.door == door]
        held = {
            key: Use(*key, holders=frozenset(pod.uid for pod in mine if pod.key == key))
            for key in {pod.key for pod in mine}
        }
        cgroups = {
            pod.uid: PodCgroups(containers={each.id: each for each in self.running(pod.uid)})
            for pod in self.pods
        }
        self.listing.set(Listing(cgroups, frozenset()) if knows() else None)
        if knows():
            main = frozenset(["main"])
            self.witnesses[door].update(
                Holder(key=pod.key, pod_uid=pod.uid, containers=main) for pod in mine
            )
        view = DoorView(
            door=door,
            offered={offer.key: offer for offer in offers},
            held=held if knows() else None,
            alone=knows(),
            boot=f"{self.boot}",
            witness=self.witnesses[door],
            numbers_at=lambda paths: frozenset(n for p, n in self.nodes().items() if p in paths),
        )
        self.records, withheld = settle(self.records, view)
        self.open[door] = {offer.key: offer for offer in offers if offer.key not in withheld}
        self.seen["withheld by number"] += any("c188" in why for why in withheld.values())
        self.seen["outranked by a holder"] += any("is held" in why for why in withheld.values())

    def usable(self, door, key):
        """Open, and still where the door last saw it."""
        offer = self.open[door].get(key)
        return key.id in self.slots and offer and offer.numbers == self.offer(key).numbers

    def replug(self):
        stick = self.chance.choice(STICKS)
        if self.slots.pop(stick, None) is None:
            self.slots[stick] = min(set(SLOTS) - set(self.slots.values()))

    def admit(self):
        door = self.chance.choice(DOORS)
        if (key := self.chance.choice([None, *self.open[door]])) and self.usable(door, key):
            [path] = self.open[door][key].hardware
            names = ["", "sidecar"][: self.chance.randint(1, 2)]  # The sandbox has no name.
            if self.runtime == "crio" and self.chance.random() < 0.5:
                names.remove("")
            running = {name: next(self.ids) for name in names}
            pinned = path if self.is_pinned(door) else None
            self.pods.append(Pod(next(self.ids), door, key, pinned, running))
            self.restart(self.pods[-1])

    def crash(self, pod):
        pod.number = None
        pod.running.pop("main", None)
        self.witnesses[pod.door].end_start(pod.uid)

    def restart(self, pod):
        self.crash(pod)
        if pod.pinned:
            pod.number = self.nodes().get(pod.pinned)
        elif self.usable(pod.door, pod.key):
            [pod.number] = self.open[pod.door][pod.key].numbers
        self.seen["started"] += bool(pod.number)
        # With DRA, a container that was created before a replug cannot start after it.
        if pod.number and pod.door == "device-plugin" and self.chance.random() < 0.5:
            self.witnesses[pod.door].expect_start(pod.uid)
        else:
            self.finish_start(pod)

    def finish_start(self, pod):
        if pod.number:
            pod.running.setdefault("main", next(self.ids))

    def report(self, pod):
        pod.shown = dict(pod.running)

    def move(self):
        self.doors[self.chance.choice(STICKS)] = self.chance.choice(DOORS)

    def edit(self):
        resources = self.chance.sample(RESOURCES, self.chance.randint(1, 2))
        self.matched_by[self.chance.choice(STICKS)] = resources

    def reboot(self):
        self.boot += 1
        self.open = {door: {} for door in DOORS}
        self.slots = dict(zip(self.slots, self.chance.sample(SLOTS, 3), strict=False))
        for pod in self.pods:
            self.crash(pod)

    def step(self):
        of_node = {self.replug: 5, self.admit: 6, self.move: 0.3, self.edit: 1, self.reboot: 0.1}
        of_pod = {self.restart: 2, self.crash: 1, self.finish_start: 1, self.report: 2}
        weights = {self.settle: 12, self.end: 2, **of_pod, **of_node}
        [action] = self.chance.choices(list(weights), list(weights.values()))
        if action in of_node:
            action()
        elif action == self.settle:
            action(self.chance.choice(DOORS))
        elif self.pods:
            action(self.chance.choice(self.pods))

    def end(self, pod):
        self.pods.remove(pod)

    def check(self):
        for one, other in combinations(self.pods, 2):
            if (one.door, one.key) != (other.door, other.key):
                assert one.number is None or one.number != other.number, (one, other)

    def open_sticks(self):
        for door in DOORS * 3:
            self.settle(door, sure=True)
        return {key.id for each in self.open.values() for key in each}


def run(seed):
    node = Node(seed)
    for _ in range(300):
        node.step()
        node.check()
    return node


def test_no_history_gives_two_holders_one_device_node_and_all_opens_in_the_end():
    seen = Counter()
    for seed in range(400):
        node = run(seed)
        seen += node.seen
        node.pods.clear()
        assert node.open_sticks() == node.slots.keys(), seed
    assert seen["started"] > 1000
    assert seen["withheld by number"] > 100
    assert seen["outranked by a holder"] > 100


def test_the_end_of_the_containers_is_enough_to_open_everything():
    tried = 0
    for seed in range(400):
        node = run(seed)
        node.pods = [
            pod
            for pod in node.pods
            if not pod.pinned
            and pod.key.id in node.slots
            and node.doors[pod.key.id] == pod.door
            and pod.key.resource in node.matched_by[pod.key.id]
        ]
        for pod in node.pods:
            node.crash(pod)
            node.report(pod)
            if node.runtime == "crio":  # Its sandbox cannot be told from a container.
                pod.running.pop("", None)
        assert node.open_sticks() == node.slots.keys(), seed
        tried += bool(node.pods)
    assert tried > 20


def trust_the_status(self, holder, among):
    return [id_ for id_, name in self._names(holder.pod_uid).items() if name == "main"]


@pytest.mark.parametrize(
    "mistake",
    [
        (rules, "_numbers_taken", lambda *_: {}),
        (rules, "_outranked", lambda *_: {}),
        (holder_containers.HolderContainers, "_may_have_device", trust_the_status),
        (holder_containers.HolderContainers, "expect_start", lambda *_: None),
    ],
    ids=lambda mistake: mistake[1],
)
def test_the_model_finds_each_rule_that_is_left_out(monkeypatch, mistake):
    monkeypatch.setattr(*mistake)
    with pytest.raises(AssertionError):
        list(map(run, range(400)))
