"""For a pod that waits: the nodes on which it would fit, and how to get it there. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bayplan.cli.output import some
from bayplan.common.kube.objects import Pod


@dataclass(frozen=True, kw_only=True)
class NodeFit:
    """What `bayplan plan --cluster` would say of the pod and one node."""

    name: str
    fits: bool
    lacking: str = ""
    notes: list[str] = field(default_factory=list)
    """The limits of a yes, such as a placement that would be misaligned."""


def way_to_another_node(pod: Pod, fits: Sequence[NodeFit]) -> str:
    """For a pod that its node has refused. The scheduler does not know that, and never moves it."""
    own = pod.spec.node_name
    if not (others := [each.name for each in fits if each.fits and each.name != own]):
        return ""
    if any(owner.controller for owner in pod.metadata.owner_references):
        replace = f"`kubectl -n {pod.metadata.namespace} delete pod {pod.metadata.name}`"
    else:
        replace = "delete it and create it again"
    return (
        f"a new pod, on {some(others)}: {replace}, with `kubectl cordon {own}` meanwhile, "
        "or the scheduler may choose that node again"
    )


def room_that_the_scheduler_passes_over(fits: Sequence[NodeFit]) -> str:
    """For an unscheduled pod in whose requests no fault was found."""
    if not (names := [each.name for each in fits if each.fits]):
        return ""
    return (
        f"the same pod, on {some(names)}; if it stays Pending, the cause is one that only the "
        "scheduler checks, such as volumes, ports or affinity to other pods"
    )
