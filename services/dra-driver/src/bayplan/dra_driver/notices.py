"""Tells people what happened to a claim: in Events, in its pods' traces, and in the log."""

import time
from collections.abc import Sequence

import structlog
from opentelemetry.trace import StatusCode
from opentelemetry.util.types import AttributeValue

from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.tracing import pod_span
from bayplan.dra_driver import metrics
from bayplan.dra_driver.claims import Ref
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.preparer import Attempt
from bayplan.dra_driver.resource_api import Discovery
from bayplan.dra_driver.witnesses import Witnesses, pods_of

log = structlog.get_logger()


class Notices:
    def __init__(
        self, events: EventRecorder, holdings: Holdings, witnesses: Witnesses, discovery: Discovery
    ) -> None:
        self._events = events
        self._holdings = holdings
        self._witnesses = witnesses
        self._discovery = discovery

    def prepared(self, attempts: Sequence[Attempt], start_ns: int) -> None:
        for attempt in attempts:
            self._trace("prepare", attempt, attempt.pods, start_ns)
            if attempt.error:
                self._event(attempt.claim, attempt.pods, "PrepareRefused", attempt.error)

    def unprepared(self, attempts: Sequence[Attempt], start_ns: int) -> None:
        users = self._witnesses.users()
        for attempt in attempts:
            pods = pods_of(attempt.record, users) if attempt.record else []
            self._trace("unprepare", attempt, pods, start_ns)
            left = self._holdings.store.records.get(attempt.claim.uid)
            if left and left.cleanup_error:
                message = f"{left.cleanup_error}; the device is withheld until a retry succeeds"
                self._event(attempt.claim, pods, "CleanupFailed", message)

    async def follow_faults(self) -> None:
        before: dict[str, str] = {}
        async for _ in self._holdings.offer.watch():
            faults, users = self._holdings.faults_in_use(), self._witnesses.users()
            for name in faults.keys() | before.keys():
                if (fault := faults.get(name)) == before.get(name):
                    continue
                for record, grant in self._holdings.holders.get(name, {}).values():
                    what = f"device {grant.physical_id} of {grant.resource}"
                    message = f"{what} has failed: {fault}" if fault else f"{what} is healthy again"
                    pods = pods_of(record, users)
                    log.warning(message, claim=str(record.claim), pods=list(map(str, pods)))
                    reason = "DeviceFailed" if fault else "DeviceRecovered"
                    self._event(record.claim, pods, reason, message, warning=bool(fault))
            before = faults

    def _trace(self, operation: str, attempt: Attempt, pods: Sequence[Ref], start_ns: int) -> None:
        metrics.OPERATIONS.labels(operation, "error" if attempt.error else "ok").inc()
        grants = attempt.record.grants if attempt.record else ()
        devices = [grant.device for grant in grants]
        attributes: dict[str, AttributeValue] = {
            "bayplan.claim": str(attempt.claim),
            "bayplan.claim.uid": attempt.claim.uid,
            "bayplan.device.ids": devices,
            "bayplan.device.physical_ids": [grant.physical_id for grant in grants],
        }

        def say() -> None:
            if attempt.error:
                log.warning(f"cannot {operation}", claim=str(attempt.claim), error=attempt.error)
            else:
                log.info(f"{operation}d", claim=str(attempt.claim), devices=devices)

        end_ns = time.time_ns()
        for pod in pods:
            name = f"dra-driver.{operation}"
            with pod_span(name, pod.uid, attributes, start_ns=start_ns, end_ns=end_ns) as span:
                if attempt.error:
                    span.set_status(StatusCode.ERROR, attempt.error)
                say()
        if not pods:
            say()

    def _event(
        self, claim: Ref, pods: Sequence[Ref], reason: str, message: str, *, warning: bool = True
    ) -> None:
        subjects = [Subject(name=p.name, namespace=p.namespace, uid=p.uid) for p in pods]
        if claim.name and (api := self._discovery.api.value):
            subjects.append(
                Subject(
                    name=claim.name,
                    namespace=claim.namespace,
                    uid=claim.uid,
                    kind="ResourceClaim",
                    api_version=api.claims.api_version,
                )
            )
        for subject in subjects:
            self._events.record(subject, reason, message, warning=warning)
