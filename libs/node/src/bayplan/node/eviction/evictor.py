"""Takes each pod that a service wants replaced through the limits, and says what became of it."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from prometheus_client import Counter

from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError, has_status
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.node.eviction.backoff import Backoff
from bayplan.node.eviction.cluster_limit import ClusterLimit
from bayplan.node.eviction.removal import BlockedError, controller_of, evict
from bayplan.node.pods import NodePods

log = structlog.get_logger()
EVICTIONS = Counter("bayplan_evictions", "Pods that were evicted.", ["cause"])
POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
BUDGET_SECONDS = 1.0
"""After an eviction: the time that the cluster gets to count it against a disruption budget."""


@dataclass(frozen=True)
class Eviction:
    """A service's wish that a pod be replaced."""

    pod_uid: str
    reason: str
    """For the Event: what is wrong with the pod."""
    after: float
    """Seconds for which the pod must have been wished away, without a break."""
    cause: str = "pod-refused"
    """The metric's label: the kind of attention that the trouble has."""
    resource: str = ""
    """Puts it under the cluster's limit. Leave it out if the pod surely does not work now."""
    objection: str = ""
    """The service's own reason not to evict after all. It is reported like any other."""


@dataclass
class _Case:
    eviction: Eviction
    since: float
    retry_at: float = 0.0
    blocked: str = ""


@dataclass(eq=False)
class Evictor:
    """Evicts while `run` runs, and only in the instance that is `reporter.leading`."""

    pods: NodePods
    events: EventRecorder
    reporter: Reporter
    state_dir: Path

    def __post_init__(self) -> None:
        self._backoff = Backoff(self.state_dir / "evictions" / f"{self.reporter.service}.json")
        self._limit = ClusterLimit(self.pods.client, self.reporter.service)
        self._cases: Latest[dict[str, _Case]] = Latest({})
        self._working: Latest[frozenset[tuple[str, str]]] = Latest(frozenset())
        self._counted = frozenset[tuple[str, str]]()

    def working(self, holders: Iterable[tuple[str, str]]) -> None:
        """The resource and UID of every pod that has started with a device that works."""
        self._working.set(frozenset(holders))

    def want(self, evictions: Iterable[Eviction]) -> None:
        """Every pod that should be replaced. One that is left out is spared, and its time reset."""
        before, cases = self._cases.value, dict[str, _Case]()
        for each in sorted(evictions, key=lambda each: (bool(each.objection), each.after)):
            if each.pod_uid not in cases:
                old = before.get(each.pod_uid)
                if old and old.eviction == each:
                    cases[each.pod_uid] = old
                else:
                    # A trouble with less patience gets all of it, however long the last one was.
                    goes_on = old and each.after >= old.eviction.after
                    since = old.since if old and goes_on else time.monotonic()
                    cases[each.pod_uid] = _Case(each, since)
        self._cases.set(cases)

    async def run(self) -> None:
        await self.reporter.leading.until(bool)
        await self._backoff.load()
        while True:
            seen = versions_of(self._cases, self._working)
            await self._count_started()
            for uid in list(self._cases.value):
                if case := self._cases.value.get(uid):
                    await self._attend(case)
            self._report()
            retry = RETRY_SECONDS if self._working.value - self._counted else None
            await any_changed(seen, within=POLL_SECONDS if self._cases.value else retry)

    async def _count_started(self) -> None:
        self._counted &= self._working.value
        new = {each for each in self._working.value - self._counted if self.pods.get(each[1])}
        for resource in {resource for resource, _ in new}:
            told = {each for each in new if each[0] == resource}
            pods = [pod for _, uid in told if (pod := self.pods.get(uid))]
            try:
                await self._limit.count_started(resource, pods)
                self._counted |= told
            except ApiError as error:
                log.debug("started pods were not counted", resource=resource, error=str(error))

    async def _attend(self, case: _Case) -> None:
        now, pod = time.monotonic(), self.pods.get(case.eviction.pod_uid)
        if not pod or pod.finished or pod.metadata.deletion_timestamp:
            case.blocked = ""
            return
        if now < max(case.since + case.eviction.after, case.retry_at):
            return
        case.retry_at = now + RETRY_SECONDS
        try:
            await self._evict(pod, case)
            case.blocked = ""
        except (BlockedError, ApiError, OSError) as error:
            if has_status(error, 404, 409):  # The pod has gone, or another node was quicker.
                case.retry_at = now
            elif (why := describe(error)) != case.blocked:
                case.blocked = why
                log.warning("a pod is not evicted", **_log_keys(pod), reason=why)
                self.events.record(Subject.of(pod), "EvictionBlocked", f"Not evicted: {why}")

    async def _evict(self, pod: Pod, case: _Case) -> None:
        """Raises BlockedError, ApiError or OSError if the pod stays."""
        eviction, uid = case.eviction, pod.metadata.uid
        controller = controller_of(pod)
        if eviction.objection:
            raise BlockedError(eviction.objection)
        pause, left = self._backoff.pause(controller.uid, uid)
        if left:
            case.retry_at = time.monotonic() + left
            raise BlockedError(f"the pod before it was evicted too, so it waits {pause:g} s")
        await evict(self.pods.client, pod, dry_run=True)
        if eviction.resource:
            await self._limit.enter(eviction.resource, pod)
        siblings = [p.metadata.uid for p in self.pods if controller in p.metadata.owner_references]
        is_evicted = False
        try:
            await self._backoff.record(controller.uid, uid, siblings)
            if eviction.pod_uid not in self._cases.value:
                return  # It has recovered during these calls.
            await evict(self.pods.client, pod)
            is_evicted = True
        finally:
            if eviction.resource and not is_evicted:
                with suppress(ApiError):
                    await self._limit.withdraw(eviction.resource, pod)
        # Until the watch shows it as being deleted, it must not be evicted again.
        case.retry_at = math.inf
        EVICTIONS.labels(eviction.cause).inc()
        log.warning("evicted a pod", **_log_keys(pod), reason=eviction.reason)
        # Also on the controller, where it can still be seen when the pod has gone.
        owner = Subject(
            name=controller.name,
            namespace=pod.metadata.namespace,
            uid=controller.uid,
            kind=controller.kind,
            api_version=controller.api_version,
        )
        for subject in (Subject.of(pod), owner):
            message = f"Evicted pod {pod.metadata.name}: {eviction.reason}"
            self.events.record(subject, "Evicted", message, new=True)
        await asyncio.sleep(BUDGET_SECONDS)

    def _report(self) -> None:
        self.reporter.set_attention(
            "eviction",
            (
                attention(
                    "eviction-blocked",
                    f"the pod should be replaced, and is not: {case.blocked}",
                    pod=PodRef(namespace=pod.key.namespace, name=pod.key.name, uid=uid),
                    resource=case.eviction.resource,
                )
                for uid, case in self._cases.value.items()
                if case.blocked and (pod := self.pods.get(uid))
            ),
        )


def _log_keys(pod: Pod) -> dict[str, str]:
    return {"pod": "/".join(pod.key), "pod_uid": pod.node_uid}
