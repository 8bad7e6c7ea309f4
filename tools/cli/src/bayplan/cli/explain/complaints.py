"""The obstacles that a pod's own status and events show. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import replace

from bayplan.cli.cluster.doors import Obstacle
from bayplan.cli.cluster.fits import schedulers_refusal
from bayplan.cli.cluster.live import LiveCluster
from bayplan.cli.explain.lookup import Crash, PodFacts
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import counted, some
from bayplan.common.reports.view import NOT_DEPLOYED, STALE
from bayplan.dra_driver.settings import DEFAULT_DRIVER_NAME
from bayplan.placement.grants import CLAIMS_DRIVER

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_AFTER_A_REBOOT = (
    "a new pod, since kubelet never tries this one again; with `expose: dra` in the inventory, "
    "a pod waits for its device instead, also after a reboot"
)
_WITHIN_ITS_SHARE = (
    "the same pod with a larger share, or with a program that keeps to BAYPLAN_SHARE_BYTES"
)
_DEVICE_ERRORS = {
    "permission denied": "the same pod, with the device node's group in its "
    "securityContext.supplementalGroups, or with `fileMode`, `uid` or `gid` in the inventory",
    "operation not permitted": "the same pod, asking for the device's resource in `limits`; a "
    "hostPath mount does not let it open a device",
    "no such file": "the same pod, opening a path that `bayplan devices` lists for a resource that "
    "this container asks for",
}


def complaints(facts: PodFacts) -> Iterator[Obstacle]:
    """What kubelet and the scheduler say."""
    status = facts.pod.status
    if status.phase == "Failed" and status.reason:
        advice = _AFTER_A_REBOOT * (status.reason == "UnexpectedAdmissionError")
        yield Obstacle(f"kubelet: {status.reason}: {status.message}", advice)
    if (refusal := schedulers_refusal(facts.pod)) is not None:
        yield Obstacle(f"the scheduler: {refusal}")
    said = []
    for container in status.all_container_statuses:
        if (waiting := container.state.get("waiting")) and waiting.reason not in _ORDINARY_WAITS:
            said += [waiting.message] * bool(waiting.message)
            yield Obstacle(f"container {container.name}: {waiting.reason}: {waiting.message}")
    yield from map(_crash, facts.crashes)
    for warning in facts.warnings:
        # BackOff only repeats a crash or a container's reason for waiting, and so may any other.
        reason, _, text = warning.partition(": ")
        if reason != "BackOff" and not any(each in text or text in each for each in said):
            yield Obstacle(warning)


def missing_pods(facts: PodFacts) -> Iterator[Obstacle]:
    if (workload := facts.workload) and workload.failure:
        yield Obstacle(f"{workload.kind} {workload.name} cannot make its pods: {workload.failure}")


def as_quota(obstacle: Obstacle, namespace: str) -> Obstacle | None:
    """The obstacle with its remedy, if it quotes a ResourceQuota's refusal."""
    if not (found := re.search(r"(?:exceeded|failed) quota: ([-.a-z0-9]+)", obstacle.cause)):
        return None
    command = f"kubectl -n {namespace} describe quota {found[1]}"
    return replace(obstacle, would_fit=f"the same request, with room in the quota: `{command}`")


def why_not_gone(
    facts: PodFacts, node: NodeReports, cluster: LiveCluster | None
) -> Iterator[Obstacle]:
    """For a pod that is still there after its grace period."""
    name = facts.pod.spec.node_name
    if node.ready is False:
        yield Obstacle(f"{name} is NotReady, so its kubelet cannot confirm that the pod has ended")
        return
    claims = filter(None, [*facts.new.claims.values(), facts.made_claim])
    used = {result.driver: claim.metadata.name for claim in claims for result in claim.results}
    gone = {driver: claim for driver, claim in used.items() if _is_gone(driver, name, cluster)}
    for driver, claim in gone.items():
        yield Obstacle(
            f"the driver {driver} is not running on {name}, and kubelet keeps the pod until that "
            f"driver has released claim {claim}",
            f"the pod goes by itself once {driver} runs there again",
        )
    if facts.finalizers:
        yield Obstacle(f"it is kept by the finalizer {some(facts.finalizers)}")
    elif not gone:
        yield Obstacle(f"its grace period is over, and kubelet on {name} has not yet removed it")


def _is_gone(driver: str, name: str, cluster: LiveCluster | None) -> bool:
    """Kubelet removes the slices of a driver that has gone, but only after half a minute."""
    if not (cluster and name in cluster.nodes):
        return False
    node = next(each for each in cluster.reports if each.name == name)
    ours = {CLAIMS_DRIVER: "orm", node.dra.driver or DEFAULT_DRIVER_NAME: "dra-driver"}
    if driver in ours and node.deployed:
        return node.view(ours[driver]).freshness in (STALE, NOT_DEPLOYED)
    snapshot = cluster.scheduler.snapshot
    publishes = any(d.id.driver == driver and d.node_name in ("", name) for d in snapshot.devices)
    return not publishes and "resourceslices" not in snapshot.unreadable


def _crash(crash: Crash) -> Obstacle:
    restarts = f" after {counted(crash.restarts, 'restart')}" * bool(crash.restarts)
    if crash.overrun:
        return Obstacle(f"{crash.overrun} ({crash.how}{restarts})", _WITHIN_ITS_SHARE)
    cause = f"container {crash.container} has ended ({crash.how}){restarts}"
    words = crash.last_words.lower() if "/dev/" in crash.last_words else ""
    advice = next((remedy for error, remedy in _DEVICE_ERRORS.items() if error in words), "")
    return Obstacle(cause + f", saying: {crash.last_words}" * bool(crash.last_words), advice)
