"""The scheduler's checks of a node that involve no DRA."""

from collections.abc import Iterator, Mapping

from bayplan.dra.selection import untolerated
from bayplan.dra.slices import Amount
from bayplan.scheduling.inputs import REQUIRED, Node, NodeRules
from bayplan.scheduling.verdict import Lack, shortage

CORDON = "node.kubernetes.io/unschedulable"
CORDONED, NOT_READY = "it is cordoned", "it is NotReady"


def objections(rules: NodeRules, node: Node) -> Iterator[str]:
    """Why the pod may not go to the node, however much room it has."""
    if not node.ready:
        yield NOT_READY
        return
    if rules.node_name not in ("", node.name):
        yield f"the pod's nodeName is {rules.node_name}"
    for key, value in rules.node_selector.items():
        if node.labels.get(key) != value:
            yield f"it lacks the label {key}={value}"
    required = rules.affinity.node_affinity.required
    if required and not required.selects(node.name, node.labels):
        yield "it does not match the pod's node affinity"
    for taint in untolerated(node.taints, rules.tolerations):
        cordoned = taint.key == CORDON
        yield CORDONED if cordoned else f"the pod does not tolerate its taint {taint}"


def shortages(requests: Mapping[str, Amount], node: Node) -> Iterator[Lack]:
    for name, needed in requests.items():
        if name not in node.allocatable and "pods" not in node.allocatable:
            continue
        total = node.allocatable.get(name, 0)
        held = [(pod, asked[name]) for pod, asked in node.pods if name in asked]
        if (free := max(total - sum(amount for _, amount in held), 0)) < needed:
            message = shortage(name, needed, free) if total else f"it has no {name}"
            holders = {pod: int(amount) for pod, amount in held if "/" in name}
            yield Lack("amount", message, name, needed, free, total, holders)


def unchecked(rules: NodeRules) -> Iterator[str]:
    """What else the pod asks of a node, which is not modelled here."""
    affinities = rules.affinity.pod_affinity, rules.affinity.pod_anti_affinity
    spreads = (each.get("whenUnsatisfiable") for each in rules.topology_spread_constraints)
    ports = [port for container in rules.containers for port in container.ports]
    asked = {
        "volumes": any({"persistentVolumeClaim", "ephemeral"} & set(v) for v in rules.volumes),
        "host ports": any(rules.host_network or port.get("hostPort") for port in ports),
        "affinity to other pods": any(each and each.get(REQUIRED) for each in affinities),
        "topology spread": "DoNotSchedule" in spreads,
    }
    if names := [name for name, present in asked.items() if present]:
        yield f"only the scheduler checks the pod's {' and '.join(names)}"
    if rules.scheduler_name not in ("", "default-scheduler"):
        yield f"the pod is for another scheduler, {rules.scheduler_name}"
    for gate in rules.scheduling_gates:
        yield f"the pod waits for its scheduling gate {gate.get('name')}"
