"""Tells people what happened to a claim: in Events, in its pods' traces, and in the log."""

import time
from collections.abc import Sequence
from dataclasses import replace

import structlog
from opentelemetry.trace import StatusCode
from opentelemetry.util.types import AttributeValue

from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.tracing import pod_span
from bayplan.dra.claims import Ref
from bayplan.dra.helper import Helper
from bayplan.dra_driver import metrics
from bayplan.dra_driver.prepare.preparer import Call
from bayplan.dra_driver.state.pod_sources import PodSources, pods_of
from bayplan.dra_driver.state.prepared import PreparedClaims

log = structlog.get_logger()


class ClaimEvents:
    def __init__(
        self, recorder: EventRecorder, helper: Helper, prepared: PreparedClaims, pods: PodSources
    ) -> None:
        self._recorder = recorder
        self._helper = helper
        self._prepared = prepared
        self._pods = pods

    def prepared(self, call: Call, start_ns: int) -> None:
        for uid, claim in call.claims.items():
            pods = call.pods.get(uid, ())
            self._trace("prepare", call, claim, pods, start_ns)
            if error := call.errors.get(uid):
                self._warn(claim, pods, "PrepareRefused", error)

    def unprepared(self, call: Call, start_ns: int) -> None:
        users = self._pods.users()
        for uid, claim in call.claims.items():
            left = self._prepared.records.get(uid)
            pods = pods_of(record, users) if (record := call.records.get(uid, left)) else []
            self._trace("unprepare", call, claim, pods, start_ns)
            if left and left.cleanup_error:
                message = f"{left.cleanup_error}; the device is withheld until a retry succeeds"
                self._warn(claim, pods, "CleanupFailed", message)

    def subject_of(self, claim: Ref) -> Subject | None:
        if not (claim.name and (api := self._helper.discovery.api.value)):
            return None
        return replace(subject(claim), kind="ResourceClaim", api_version=api.claims.api_version)

    async def follow_faults(self) -> None:
        before: dict[str, str] = {}
        async for offer in self._prepared.offer.watch():
            held, users = self._prepared.held_devices(), self._pods.users()
            faults = {n: d.device.fault for n, d in offer.devices.items() if n in held}
            faults |= {grant.physical_name: fault for grant, fault in self._prepared.absent()}
            for name in faults.keys() | before.keys():
                if (fault := faults.get(name, "")) != before.get(name, ""):
                    for record, grant in self._prepared.holders(name):
                        what = f"device {grant.physical_id} of {grant.resource}"
                        said = (
                            f"{what} has failed: {fault}" if fault else f"{what} is healthy again"
                        )
                        reason = "DeviceFailed" if fault else "DeviceRecovered"
                        self._warn(record.claim, pods_of(record, users), reason, said, bool(fault))
            before = faults

    def _warn(
        self, claim: Ref, pods: Sequence[Ref], reason: str, message: str, warning: bool = True
    ) -> None:
        for each in filter(None, [*map(subject, pods), self.subject_of(claim)]):
            self._recorder.record(each, reason, message, warning=warning)

    def _trace(
        self, operation: str, call: Call, claim: Ref, pods: Sequence[Ref], start_ns: int
    ) -> None:
        error, record = call.errors.get(claim.uid), call.records.get(claim.uid)
        metrics.OPERATIONS.labels(operation, "error" if error else "ok").inc()
        grants = record.grants if record else ()
        devices = [grant.device for grant in grants]
        attributes: dict[str, AttributeValue] = {
            "bayplan.claim": str(claim),
            "bayplan.claim.uid": claim.uid,
            "bayplan.device.ids": devices,
            "bayplan.device.physical_ids": [grant.physical_id for grant in grants],
        }

        def say() -> None:
            if error:
                log.warning(f"cannot {operation}", claim=str(claim), error=error)
            else:
                log.info(f"{operation}d", claim=str(claim), devices=devices)

        end_ns = time.time_ns()
        for pod in pods:
            name = f"dra-driver.{operation}"
            with pod_span(name, pod.uid, attributes, start_ns=start_ns, end_ns=end_ns) as span:
                if error:
                    span.set_status(StatusCode.ERROR, error)
                say()
        if not pods:
            say()


def subject(ref: Ref) -> Subject:
    return Subject(name=ref.name, namespace=ref.namespace, uid=ref.uid)
