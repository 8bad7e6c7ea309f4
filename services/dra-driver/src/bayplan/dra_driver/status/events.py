"""Tells people what happened to a claim: in Events, in its pods' traces, and in the log."""

import time
from collections import Counter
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
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Record
from bayplan.hardware.division import USE_SHARES, is_gpu

log = structlog.get_logger()


class ClaimEvents:
    """Records the outcome of each Prepare and Unprepare, for the claim and for its pods."""

    def __init__(
        self, recorder: EventRecorder, helper: Helper, prepared: PreparedClaims, pods: PodSources
    ) -> None:
        self._recorder = recorder
        self.api = helper.discovery.api
        self._prepared = prepared
        self._pods = pods

    def prepared(self, call: Call, start_ns: int) -> None:
        for uid, claim in call.claims.items():
            pods = call.pods.get(uid, ())
            self._trace("prepare", call, claim, pods, start_ns)
            if error := call.errors.get(uid):
                self._warn(claim, pods, "PrepareRefused", error)
            elif (record := call.records.get(uid)) and (spread := self._spread(record)):
                self._warn(claim, pods, "ReplicasSpread", spread)

    def unprepared(self, call: Call, start_ns: int) -> None:
        users = self._pods.by_claim()
        for uid, claim in call.claims.items():
            left = self._prepared.records.get(uid)
            record = call.records.get(uid, left)
            later = (Ref(*pod.key, pod.metadata.uid) for pod in users.get(claim.key, ()))
            pods = (
                [pod for pod in dict.fromkeys([*record.pods, *later]) if pod.uid] if record else []
            )
            self._trace("unprepare", call, claim, pods, start_ns)
            if left and left.cleanup_error:
                message = f"{left.cleanup_error}; the device is withheld until a retry succeeds"
                self._warn(claim, pods, "CleanupFailed", message)

    def subject_of(self, claim: Ref) -> Subject | None:
        if not (claim.name and (api := self.api.value)):
            return None
        return replace(subject(claim), kind="ResourceClaim", api_version=api.claims.api_version)

    def _spread(self, record: Record) -> str:
        """Says so if one request has replicas of several GPUs.

        Its author may have counted replicas as pieces of one card's memory.
        """
        counts: dict[str, Counter[str]] = {}
        for grant in record.grants:
            offered = self._prepared.offer.value.find(grant.device)
            if offered and offered.replicas > 1 and is_gpu(offered.device) and not grant.admin:
                counts.setdefault(grant.request, Counter())[offered.device.label] += grant.replicas
        for cards in (each for each in counts.values() if len(each) > 1):
            parts = " and ".join(f"{number} of {card}" for card, number in cards.items())
            return f"one request has the replicas of several GPUs: {parts}; {USE_SHARES}"
        return ""

    def _warn(self, claim: Ref, pods: Sequence[Ref], reason: str, message: str) -> None:
        for each in filter(None, [*map(subject, pods), self.subject_of(claim)]):
            self._recorder.record(each, reason, message)

    def _trace(
        self, operation: str, call: Call, claim: Ref, pods: Sequence[Ref], start_ns: int
    ) -> None:
        error, record = call.errors.get(claim.uid), call.records.get(claim.uid)
        metrics.OPERATIONS.labels(operation, "error" if error else "ok").inc()
        grants = record.grants if record else ()
        devices = [grant.device for grant in grants]
        ids = [grant.physical_id for grant in grants]
        attributes: dict[str, AttributeValue] = {
            "bayplan.claim": str(claim),
            "bayplan.claim.uid": claim.uid,
            "bayplan.device.ids": devices,
            "bayplan.device.physical_ids": ids,
        }

        def say() -> None:
            if error:
                log.warning(f"cannot {operation}", claim=str(claim), error=error)
            else:
                log.info(f"{operation}d", claim=str(claim), devices=devices, ids=ids)

        end_ns = time.time_ns()
        for pod in pods:
            name = f"dra-driver.{operation}"
            with pod_span(
                name, pod.uid, attributes, pod=str(pod), start_ns=start_ns, end_ns=end_ns
            ) as span:
                if error:
                    span.set_status(StatusCode.ERROR, error)
                say()
        if not pods:
            say()


def subject(ref: Ref) -> Subject:
    return Subject(name=ref.name, namespace=ref.namespace, uid=ref.uid)
