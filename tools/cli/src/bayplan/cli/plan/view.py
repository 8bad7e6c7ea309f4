"""What `bayplan plan` shows. All outside text passes through `printable`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import msgspec
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from bayplan.cli.cluster.empty import devices_behind
from bayplan.cli.cluster.fits import by_answer, node_fits
from bayplan.cli.machine.picture import machine_picture
from bayplan.cli.machine.survey import ScannedMachine
from bayplan.cli.output import counted, printable, some, table
from bayplan.cli.plan.placing import PlannedPod
from bayplan.common.cpulist import format_cpulist
from bayplan.hardware.topology_report import machine_message
from bayplan.placement import Settings, reserved_cpus


def plan_data(pods: Sequence[PlannedPod]) -> Any:
    def pod_data(pod: PlannedPod) -> dict[str, object]:
        decision = pod.decision
        return {
            "name": pod.manifest.name,
            "namespace": pod.manifest.pod.metadata.namespace,
            "admitted": decision.admitted,
            "undecided": pod.undecided,
            "reason": decision.reason,
            "topology_policy": decision.topology_policy,
            "containers": [
                {
                    "name": container.name,
                    "cpus": container.cpus,
                    "memory_nodes": container.memory_nodes,
                    "init": container.init,
                    "memory": container.memory,
                    "devices": pod.devices.get(container.name, ()),
                    "reasons": container.reasons,
                    "alternatives": container.alternatives,
                }
                for container in decision.containers
            ],
            "would_fit": decision.would_fit,
            "flags": decision.flags,
            "unknown": pod.unknown,
        }

    return msgspec.to_builtins({"pods": [pod_data(pod) for pod in pods]})


def cluster_data(pods: Sequence[PlannedPod]) -> object:
    data = plan_data(pods)
    for entry, pod in zip(data["pods"], pods, strict=True):
        entry |= {"node": pod.node, "nodes": [*map(asdict, node_fits(pod.outcomes))]}
    return data


def cluster_view(pods: Sequence[PlannedPod], wide: bool) -> Iterator[RenderableType]:
    """Of a workload's replicas it shows the first, and the first that is refused; wide, all."""
    rows: list[tuple[str, str, Text]] = []
    shown = set()
    for pod in _named_apart(pods):
        key = id(pod.manifest.pod), bool(pod.node)
        if wide or key not in shown:
            for answer, nodes in by_answer(node_fits(pod.outcomes)).items():
                text = Text(printable(answer), "red" if answer.startswith("no") else "")
                rows.append((pod.manifest.name, some(nodes, None if wide else 5), text))
        shown.add(key)
    yield table(["POD", "NODES", "FITS"], rows)
    placed = sum(bool(pod.node) for pod in pods)
    unsure = sum(not pod.outcomes[pod.node].fits for pod in pods if pod.node)
    summary = f"\nTaken in order, {placed} of {counted(len(pods), 'pod')} would be placed"
    yield summary + f", {unsure} of them only if what was not checked allows" * bool(unsure) + "."


def plan_view(
    found: ScannedMachine, pods: Sequence[PlannedPod], settings: Settings, wide: bool
) -> Iterator[RenderableType]:
    pods = list(_named_apart(pods))
    cpu_holders, device_holders, behind = {}, defaultdict(list), devices_behind(found)
    for pod in pods:
        for container in pod.decision.containers:
            cpu_holders.update(dict.fromkeys(container.cpus, pod.manifest.name))
        names = {(each.resource, each.id) for given in pod.devices.values() for each in given}
        for device in {device for name in names for device in behind.get(name, [name])}:
            device_holders[device].append(pod.manifest.name)
    yield machine_picture(
        machine_message(found.machine),
        cpu_holders=cpu_holders,
        devices=found.drawn_devices(device_holders),
        reserved_cpus=reserved_cpus(found.machine, settings),
    )
    yield ""
    headings = ["POD", "CONTAINER", "CPUS", "MEMORY NODES", "DEVICES"]
    yield table(headings, [row for pod in pods for row in _rows(pod)])
    for pod in pods:
        if lines := list(_explanation(pod, wide)):
            verdict = (" is refused", "bold red") if pod.refused else ("", "bold")
            yield Text(f"\n{printable(pod.manifest.name)}{verdict[0]}", verdict[1])
            yield from (Padding(Text(printable(line)), (0, 2), expand=False) for line in lines)


def _named_apart(pods: Sequence[PlannedPod]) -> Iterator[PlannedPod]:
    """With their namespaces before their names, if there are several."""
    several = len({pod.manifest.pod.metadata.namespace for pod in pods}) > 1
    for pod in pods:
        name = f"{pod.manifest.pod.metadata.namespace}/" * several + pod.manifest.name
        yield replace(pod, manifest=replace(pod.manifest, name=name))


def _rows(pod: PlannedPod) -> Iterator[tuple[str | Text, ...]]:
    if not pod.decision.admitted:
        verdict = Text("refused", "bold red") if pod.refused else "cannot tell"
        yield pod.manifest.name, "-", verdict, "-", "-"
        return
    for container in pod.decision.containers:
        devices = Counter(f"{d.resource} {d.id}" for d in pod.devices.get(container.name, ()))
        yield (
            pod.manifest.name,
            container.name + " (init)" * container.init,
            format_cpulist(container.cpus) or "shared",
            format_cpulist(container.memory_nodes) or "any",
            ", ".join(name + f" x{count}" * (count > 1) for name, count in devices.items()) or "-",
        )


def _explanation(pod: PlannedPod, wide: bool) -> Iterator[str]:
    decision = pod.decision
    if not decision.admitted:
        yield decision.reason
    for container in decision.containers if wide else ():
        if decision.admitted:
            yield from (f"{container.name}: {reason}" for reason in container.reasons)
        for loser in container.alternatives:
            yield f"{container.name}: not on {format_cpulist(loser.numa_nodes)}: {loser.reason}"
    if decision.would_fit:
        yield f"It would fit with {', or with '.join(decision.would_fit)}."
    yield from (f"Note: {flag}" for flag in decision.flags)
