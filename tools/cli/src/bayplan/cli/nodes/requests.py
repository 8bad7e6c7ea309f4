"""What pods ask of a node, counted as the scheduler counts. No I/O."""

from fractions import Fraction

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.common.quantity import parse_quantity


def effective_requests(pod: api.Pod) -> dict[str, Fraction]:
    """The most that its containers use at once, or its pod-level request; plus its overhead."""
    peak: dict[str, Fraction] = {}
    lasting: dict[str, Fraction] = {}
    for container in pod.containers:
        for resource, quantity in container.requests.items():
            now = lasting.get(resource, 0) + parse_quantity(quantity)
            peak[resource] = max(peak.get(resource, now), now)
            if container.sidecar or not container.init:
                lasting[resource] = now
    peak |= {resource: parse_quantity(quantity) for resource, quantity in pod.requests.items()}
    for resource, quantity in pod.overhead.items():
        peak[resource] = peak.get(resource, 0) + parse_quantity(quantity)
    return peak


def unrequested(node: api.NodeState) -> dict[str, Fraction]:
    """Each allocatable resource, less what the node's unfinished pods ask for."""
    left = {resource: parse_quantity(amount) for resource, amount in node.allocatable.items()}
    for pod in node.pods:
        if pod.phase not in ("Succeeded", "Failed"):
            for resource, amount in effective_requests(pod).items():
                if resource in left:
                    left[resource] = max(left[resource] - amount, Fraction(0))
    return left
