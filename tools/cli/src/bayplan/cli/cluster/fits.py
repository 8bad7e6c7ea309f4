"""Whether a pod fits each node, as `plan --cluster` and `explain` both say it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bayplan.common.kube.objects import Pod
from bayplan.scheduling.admission import Outcome


@dataclass(frozen=True)
class NodeFit:
    """The answer for one node. `fits` is None where something could not be checked."""

    name: str
    fits: bool | None
    lacking: str
    notes: list[str]


def node_fits(outcomes: Mapping[str, Outcome]) -> list[NodeFit]:
    return [NodeFit(name, each.fits, each.lacking, each.notes) for name, each in outcomes.items()]


def by_answer(fits: Iterable[NodeFit]) -> dict[str, list[str]]:
    """The nodes that have each answer, those with room first."""
    alike = defaultdict(list)
    for each in sorted(fits, key=lambda each: (not each.fits, each.fits is False, each.name)):
        word = {True: "yes", None: "cannot tell", False: f"no: {each.lacking}"}[each.fits]
        alike["; ".join([word, *each.notes])].append(each.name)
    return alike


def schedulers_refusal(pod: Pod) -> str | None:
    """Why the scheduler last gave the pod no node, less the evictions that it considered."""
    for each in pod.status.conditions:
        if (each.type, each.status) == ("PodScheduled", "False"):
            return each.message.partition(" preemption: ")[0] or each.reason
    return None
