"""Through any edits, whatever the slices let a scheduler allocate, Prepare admits."""

import random
from collections import Counter

import pytest

from bayplan.dra.claims import AllocatedDevice, Ref
from bayplan.dra.driver import Features
from bayplan.dra_driver.offer import build_offer
from bayplan.dra_driver.prepare.admission import check_free, grants_for
from bayplan.dra_driver.publish.entries import slice_devices
from bayplan.dra_driver.state.records import Record
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry

GI = 1 << 30
GPU, NIC = "a.io/gpu", "a.io/nic"


def random_offer(rng):
    def entry(name, **keys):
        ids = [each for each in "01" if rng.random() < 0.9]
        devices = tuple(Device(id=i, fault="broken" * (rng.random() < 0.1)) for i in ids)
        return Entry(Resource(name=name, expose="dra", source=None, **keys), devices)

    sizes = tuple(size * GI for size in rng.sample([2, 3, 4], 2))
    divisions = [{}, {"replicas": 3}, *({"shares": sizes, "memory": n * GI} for n in (5, 8, 9))]
    entries = [entry(GPU, **rng.choice(divisions)), entry(NIC, replicas=rng.randint(1, 4))]
    if together := rng.choice([(), (GPU, NIC), (GPU, GPU)]):
        entries.append(
            Entry(Resource(name="a.io/p", expose="dra", source=None, together=together), ())
        )
    return build_offer(Catalog({each.resource.name: each for each in entries}), withheld={})


def allocatable(entries, allocated):
    """As the scheduler reckons, from the entries that are listed now."""
    left = Counter({use.counter: use.total for each in entries for use in each.consumes})
    for each in entries:
        if each.name in allocated:
            left.subtract({use.counter: use.amount for use in each.consumes})
    assert min(left.values(), default=0) >= 0, "a counter below zero stops the whole pool"
    return [
        each.name
        for each in entries
        if not (each.name in allocated or each.taints or each.shareable)
        and all(use.amount <= left[use.counter] for use in each.consumes)
    ]


def record_of(name, offer):
    allocated = AllocatedDevice(request="r", pool="node", device=name, consumed={})
    return Record(claim=Ref("", name, name), grants=grants_for([allocated], offer))


@pytest.mark.parametrize("counters", [True, False])
@pytest.mark.parametrize("taints", [True, False])
def test_no_pod_is_bound_only_to_be_refused(counters, taints):
    features = Features(taints=taints, consumable_capacity=True, shared_counters=counters)
    rng, held, admitted = random.Random(1), {}, 0

    def published():
        grants = [grant for record in held.values() for grant in record.grants]
        return [
            each for each in slice_devices(offer, grants, features) if taints or not each.taints
        ]

    for turn in range(1500):
        if turn % 5 == 0:
            offer = random_offer(rng)
        entries = published()
        for _ in range(rng.randint(0, 4)):
            if held and rng.random() < 0.5:
                del held[rng.choice(sorted(held))]
            elif free := allocatable(entries, held):
                record = record_of(name := rng.choice(free), offer)
                check_free(record, offer, lambda _: (), held.values())
                held[name], admitted = record, admitted + 1
            if rng.random() < 0.5:  # Else the slices lag behind.
                entries = published()
    assert admitted > 500
