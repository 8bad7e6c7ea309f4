"""The obstacles that a pod's own status and events show. No I/O."""

from collections.abc import Iterator

from bayplan.cli.cluster.doors import Obstacle
from bayplan.cli.explain.lookup import PodFacts

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_AFTER_A_REBOOT = (
    "a new pod, since kubelet never tries this one again; with `expose: dra` in the inventory, "
    "a pod waits for its device instead, also after a reboot"
)


def complaints(facts: PodFacts) -> Iterator[Obstacle]:
    """What kubelet and the scheduler say."""
    status = facts.pod.status
    if status.phase == "Failed" and status.reason:
        advice = _AFTER_A_REBOOT * (status.reason == "UnexpectedAdmissionError")
        yield Obstacle(f"kubelet: {status.reason}: {status.message}", advice)
    for condition in status.conditions:
        if (condition.type, condition.status) == ("PodScheduled", "False"):
            # The rest of the message is about the evictions that the scheduler considered.
            message = condition.message.partition(" preemption: ")[0]
            yield Obstacle(f"the scheduler: {message or condition.reason}")
    for container in (*status.init_container_statuses, *status.container_statuses):
        if (waiting := container.state.get("waiting")) and waiting.reason not in _ORDINARY_WAITS:
            yield Obstacle(f"container {container.name}: {waiting.reason}: {waiting.message}")
    yield from map(Obstacle, facts.warnings)
