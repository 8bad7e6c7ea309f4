"""Holds what bayplan and Kubernetes say against what the containers really have."""

import json
from itertools import product

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.services import fetch_page
from chaos.containers import running_containers
from chaos.stage import NODE_SERVICES, RESOURCE_OF
from chaos.sticks import EACH

SLICES = "/apis/resource.k8s.io/v1/resourceslices"


def unready(stage):
    instances = [(stage.cluster, "informer"), *product(stage.nodes, NODE_SERVICES)]
    return [
        f"{service} on {node.name} is not ready"
        for node, service in instances
        if not fetch_page(node, service, "/readyz")
    ]


def differing_views(checker):
    """Where cgroups, Kubernetes and `bayplan status` differ. Empty once all has settled."""
    stage = checker.stage
    containers = running_containers(*stage.nodes)
    by_node = {node: [c for c in containers if c.node == node.name] for node in stage.nodes}
    found = []
    for node, here in by_node.items():
        found += _cpu_disagreements(here)
        found += _capacity_disagreements(checker, node, here)
    if found:
        return found  # Running `bayplan status` would only take CPU time from the services.
    try:
        status = json.loads(stage.cluster.run(["bayplan", "status", "-o", "json"]))
    except (SandboxError, ValueError) as error:
        return [f"bayplan status: {error}"]
    unchanged = containers & running_containers(*stage.nodes)
    reported = {node["name"]: node["pods"] for node in status["nodes"]}
    for node, here in by_node.items():
        steady = [each for each in here if each in unchanged]
        found += _status_disagreements(checker, node, steady, reported.get(node.name, []))
        found += _attention_disagreements(checker, steady, status["attention"])
    return found


def _is_blind(checker, container):
    """Its stick surely has another number now."""
    now, own = checker.stage.sticks[container.node].now, checker.own_stick.get(container.pod)
    return bool(own) and any(now.get(minor) not in own for minor in container.minors)


def _attention_disagreements(checker, containers, attention):
    said = {each.get("pod") for each in attention if each["kind"] == "dead-device-node"}
    for container in containers:
        blind, flagged = _is_blind(checker, container), f"default/{container.pod}" in said
        if blind and not flagged:
            yield f"{container.pod} has a dead device node, and status does not say so"
        if flagged and not blind and len(checker.own_stick.get(container.pod, ())) == 1:
            yield f"{container.pod} has its own stick, and status says that its device node is dead"


def _cpu_disagreements(containers):
    held = [cpu for container in containers for cpu in container.exclusive]
    if len(held) != len(set(held)):
        yield f"an exclusive CPU has two holders: {held}"
    for container in containers:
        if not container.exclusive and container.cpus & set(held):
            yield f"{container.pod} still runs on an exclusive CPU"
        if container.exclusive and container.throttled:
            yield f"{container.pod} has its own CPU, and still a CFS quota"
        if container.kind == "aligned" and not container.exclusive:
            yield f"{container.pod} does not run on the CPU that it claimed"


def _status_disagreements(checker, node, containers, reported):
    holdings = {pod["name"]: pod["containers"][0] for pod in reported if pod["containers"]}
    for container in containers:
        said = holdings.pop(container.pod, {"cpus": [], "devices": []})
        own = checker.own_stick.get(container.pod, checker.stage.sticks[node.name].names)
        own = ["lent"] if container.wired else [f"card{n}" for n in container.cards] or own
        matches = [any(name in device["id"] for name in own) for device in said["devices"]]
        expected = [True] * (
            container.kind in RESOURCE_OF or container.wired or bool(container.cards)
        )
        if (set(said["cpus"]), matches) != (container.exclusive, expected):
            yield f"status says {said}, but {container.pod} has {container.cpus} and one of {own}"
    # A pod that is admitted holds its hardware before its container starts.
    pods = checker.stage.pods() or ()
    waiting = {p["metadata"]["name"] for p in pods if p["status"]["phase"] != "Failed"}
    for name, said in holdings.items():
        if (said["cpus"] or said["devices"]) and name not in waiting:
            yield f"status says that {name}, which has ended, holds {said}"


def _capacity_disagreements(checker, node, containers):
    """A stick whose number another stick's holder can reach is rightly kept from new pods."""
    now = checker.stage.sticks[node.name].now
    reached = [
        now[minor]
        for container in containers
        for minor in container.minors & now.keys()
        if checker.own_stick.get(container.pod) != {now[minor]}
    ]
    status = (node.cluster.read(f"/api/v1/nodes/{node.name}") or {}).get("status", {})
    slices = node.cluster.read(f"{SLICES}?fieldSelector=spec.nodeName={node.name}") or {}
    offered = {
        "plugged": int(status.get("allocatable", {}).get("example.com/plugged", 0)),
        "claimed": sum(
            "claimed" in device["name"] and not device.get("taints")
            for each in slices.get("items", ())
            for device in each["spec"].get("devices") or ()
        ),
    }
    for resource, count in offered.items():
        usable = EACH - sum(name.startswith(resource) for name in reached)
        if not usable <= count <= EACH:
            yield f"{node.name} offers {count} {resource} sticks; {usable} of {EACH} are usable"
