"""The ledger's invariant, over seeded histories of a node with sticks, two doors and containers.

The model knows the truth: which numbers each container was started with. The doors know only what
they last saw, and at times not even their holders.
"""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, count

import pytest

from bayplan.node.ledger import rules
from bayplan.node.ledger.records import DeviceKey, Records, Use
from bayplan.node.ledger.rules import DoorView, Running, settle

DOORS = ("device-plugin", "dra")
STICKS = "ABC"
SLOTS = range(4)


@dataclass
class Holder:
    uid: str
    door: str
    stick: str
    pinned: str | None
    """The path that its container is given at every start, where there is no CDI."""
    number: str | None = None
    """Of its container, if one runs."""
    started: float = 0.0


class Node:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.records, self.now, self.boot, self.uids = Records(), 100.0, 0, count()
        self.slots = {}
        self.doors = {stick: self.chance.choice(DOORS) for stick in STICKS}
        self.without_cdi = self.chance.random() < 0.3
        self.open = {door: {} for door in DOORS}
        self.holders = []
        self.seen = Counter()

    def nodes(self):
        return {f"/dev/tty{slot}": f"c188:{slot}" for slot in self.slots.values()}

    def offer(self, stick):
        slot = self.slots[stick]
        path, number = frozenset([f"/dev/tty{slot}"]), frozenset([f"c188:{slot}"])
        pinned = path if self.is_pinned(self.doors[stick]) else frozenset()
        return Use(
            "a.io/stick",
            stick,
            path,
            origin="o",
            pinned=pinned,
            numbers=number,
            boot=f"{self.boot}",
        )

    def is_pinned(self, door):
        return self.without_cdi and door == "device-plugin"

    def settle(self, door, *, sure=False):
        def knows():
            return sure or self.chance.random() < 0.85

        offers = [self.offer(stick) for stick in self.slots if self.doors[stick] == door]
        mine = [holder for holder in self.holders if holder.door == door]
        held = {
            key: Use(*key, holders=frozenset(h.uid for h in mine if h.stick == key.id))
            for key in {DeviceKey("a.io/stick", holder.stick) for holder in mine}
        }
        hears_pods = knows()

        def running(key):
            starts = [h.started // 1 for h in mine if h.stick == key.id and h.number]
            return Running(starts, self.now) if hears_pods else Running()

        view = DoorView(
            door=door,
            offered={offer.key: offer for offer in offers},
            held=held if knows() else None,
            alone=knows(),
            now=self.now,
            boot=f"{self.boot}",
            running=running,
            numbers_at=lambda paths: frozenset(n for p, n in self.nodes().items() if p in paths),
        )
        self.records, withheld = settle(self.records, view)
        self.open[door] = {offer.id: offer for offer in offers if offer.key not in withheld}
        self.seen["withheld by number"] += any("c188" in why for why in withheld.values())

    def usable(self, door, stick):
        """Open, and still where the door last saw it."""
        offer = self.open[door].get(stick)
        return stick in self.slots and offer and offer.numbers == self.offer(stick).numbers

    def replug(self):
        stick = self.chance.choice(STICKS)
        if self.slots.pop(stick, None) is None:
            self.slots[stick] = min(set(SLOTS) - set(self.slots.values()))

    def admit(self):
        door, stick = self.chance.choice(DOORS), self.chance.choice(STICKS)
        if self.usable(door, stick):
            [path] = self.open[door][stick].hardware
            pinned = path if self.is_pinned(door) else None
            self.holders.append(Holder(f"{next(self.uids)}", door, stick, pinned))
            self.start(self.holders[-1])

    def start(self, holder):
        holder.number, holder.started = None, self.now
        if holder.pinned:
            holder.number = self.nodes().get(holder.pinned)
        elif self.usable(holder.door, holder.stick):
            [holder.number] = self.open[holder.door][holder.stick].numbers
        self.seen["started"] += bool(holder.number)

    def step(self):
        self.now += self.chance.choice([0.1, 0.4, 3])
        kinds = {"settle": 12, "replug": 5, "admit": 6, "restart": 2, "end": 2, "edit": 0.3}
        [kind] = self.chance.choices([*kinds, "reboot"], [*kinds.values(), 0.1])
        if kind == "settle":
            self.settle(self.chance.choice(DOORS))
        elif kind == "replug":
            self.replug()
        elif kind == "admit":
            self.admit()
        elif kind == "edit":
            self.doors[self.chance.choice(STICKS)] = self.chance.choice(DOORS)
        elif kind == "reboot":
            self.boot += 1
            self.open = {door: {} for door in DOORS}
            self.slots = dict(zip(self.slots, self.chance.sample(SLOTS, 3), strict=False))
            for holder in self.holders:
                holder.number = None
        elif self.holders and kind == "restart":
            self.start(self.chance.choice(self.holders))
        elif self.holders:
            self.holders.remove(self.chance.choice(self.holders))

    def check(self):
        for one, other in combinations(self.holders, 2):
            if (one.door, one.stick) != (other.door, other.stick):
                assert one.number is None or one.number != other.number, (one, other)


def run(seed):
    node = Node(seed)
    for _ in range(300):
        node.step()
        node.check()
    return node


def test_no_history_gives_two_holders_one_device_node_and_all_opens_in_the_end():
    seen = Counter()
    for seed in range(100):
        node = run(seed)
        seen += node.seen
        node.holders.clear()
        for door in DOORS * 2:
            node.settle(door, sure=True)
        assert {stick for each in node.open.values() for stick in each} == node.slots.keys(), seed
    assert seen["started"] > 500
    assert seen["withheld by number"] > 50


def test_restarting_the_containers_is_enough_to_open_everything():
    tried = 0
    for seed in range(100):
        node = run(seed)
        node.holders = [
            each
            for each in node.holders
            if not each.pinned and each.stick in node.slots and node.doors[each.stick] == each.door
        ]
        for holder in node.holders:
            holder.number = None
        for door in DOORS * 3:
            node.now += 2
            node.settle(door, sure=True)
        assert {stick for each in node.open.values() for stick in each} == node.slots.keys(), seed
        tried += bool(node.holders)
    assert tried > 10


def test_the_model_finds_the_fault_if_numbers_are_not_held(monkeypatch):
    monkeypatch.setattr(rules, "_numbers_taken", lambda *_: {})
    with pytest.raises(AssertionError):
        list(map(run, range(100)))
