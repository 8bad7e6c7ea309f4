"""Which devices to prefer, and which CPUs go with the devices that a container has."""

from collections import Counter

import pytest

from bayplan.placement import (
    DeviceLocality,
    Holdings,
    PodRequest,
    Policy,
    Scope,
    Settings,
    plan_pod,
    would_fit,
)
from bayplan.placement.device_choice import cpu_room, order_numa_nodes
from testkit.machines import uniform_machine
from testkit.planning import TWO_NODES, places, plan, wants

SINGLE = Policy.SINGLE_NUMA_NODE


@pytest.mark.parametrize("burst", [False, True])
def test_five_pods_of_four_cpus_and_a_device_fit_on_ten_and_twelve_cpus(burst):
    devices, cpus, pending, sent = Counter({0: 4, 1: 4}), Counter({0: 10, 1: 12}), Counter(), []
    for _ in range(5):
        node = order_numa_nodes(devices, 1, {n: cpu_room(n, cpus, pending) for n in cpus})[0]
        sent.append(node)
        devices[node] -= 1
        if burst:
            pending[node] += 1
        else:
            cpus[node] -= 4
    assert sent == [1, 0, 1, 0, 1]


def test_enough_devices_on_one_node_matter_more_than_cpus():
    assert order_numa_nodes({0: 2, 1: 1, None: 1}, 2, {0: 1, 1: 12}) == [0, 1, None]
    assert order_numa_nodes({0: 4, 1: 2, 2: 1}, 2, {}) == [1, 0, 2]


def test_cpus_go_where_most_of_the_devices_are():
    assert places(plan(wants(2, gpus=[0, 1, 1])))[0][0] == [4, 5]
    assert places(plan(wants(2, gpus=[0, 0, 1])))[0][0] == [1, 2]
    assert places(plan(wants(5, gpus=[0, 0, 1])))[0][0] == [1, 2, 3, 4, 5]
    machine = uniform_machine(4, 4)
    assert places(plan(wants(2, gpus=[1, 2, 3, 3]), on=machine))[0][0] == [12, 13]


def advised(*containers, held, spare, scope=Scope.CONTAINER):
    settings = Settings(topology_policy=SINGLE, topology_scope=scope)
    arguments = TWO_NODES, Holdings(frozenset(held)), PodRequest(containers=containers), settings
    assert plan_pod(*arguments, advise=False).would_fit == ()
    return would_fit(*arguments, [DeviceLocality(*each) for each in spare])


def test_advice_names_a_free_device_that_would_fit():
    spare = [("example.com/nic", (1,), "nic"), ("example.com/gpu", (1,), "gpu7")]
    assert advised(wants(3, gpus=[0]), held=[1], spare=spare)[0] == (
        "example.com/gpu gpu7 on NUMA node 1, instead of the one on node 0"
    )
    for containers, held in [([wants(3, gpus=[0])], [1, 4, 5]), ([wants(3, gpus=[0, 0])], [1])]:
        assert not any("gpu7" in each for each in advised(*containers, held=held, spare=spare))


def test_under_pod_scope_advice_moves_every_containers_devices():
    spare = [("example.com/gpu", (1,), "a"), ("example.com/gpu", (1,), "b")]
    containers = wants(2, name="x", gpus=[0]), wants(2, name="y", gpus=[0])
    assert advised(*containers, held=[], spare=spare, scope=Scope.POD)[0] == (
        "example.com/gpu a and example.com/gpu b on NUMA node 1, instead of those on node 0"
    )
