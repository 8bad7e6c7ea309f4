"""Short ways to ask the planner for a pod, and to read its answer."""

from dataclasses import replace

from bayplan.placement import (
    ContainerRequest,
    DeviceLocality,
    Holdings,
    PodRequest,
    Policy,
    Settings,
    plan_pod,
)
from testkit.machines import GI, uniform_machine

TWO_NODES = uniform_machine(2, 4)


def wants(cpus, gi=1, *, name="main", gpus=(), **fields):
    devices = tuple(DeviceLocality("example.com/gpu", (node,)) for node in gpus)
    fields = {"memory": {"memory": gi * GI}, "devices": devices} | fields
    return ContainerRequest(name=name, cpus=cpus, **fields)


def plan(*containers, on=TWO_NODES, held=(), policy=Policy.BEST_EFFORT, asks="", **settings):
    holdings = held if isinstance(held, Holdings) else Holdings(frozenset(held))
    request = PodRequest(containers=containers, topology_policy=asks)
    return plan_pod(on, holdings, request, Settings(topology_policy=policy, **settings))


def places(decision):
    assert decision.admitted, decision.reason
    return [(list(c.cpus), list(c.memory_nodes)) for c in decision.containers]


def isolating(machine, *cpus):
    """The machine, booted with isolcpus set to these."""
    return replace(machine, cpus=tuple(replace(c, isolated=c.id in cpus) for c in machine.cpus))
