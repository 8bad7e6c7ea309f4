"""The driver's report, kept in serialised parts: a Prepare encodes only its own claim."""

from collections import Counter
from collections.abc import Sequence

from bayplan.api.report.v1 import types_pb2
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.common.reports.writer import Reporter
from bayplan.dra_driver import metrics
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.offer import Offered
from bayplan.dra_driver.store import Record


class ClaimsReporter:
    def __init__(self, reporter: Reporter, holdings: Holdings, *, driver: str, pool: str) -> None:
        self._reporter = reporter
        self._holdings = holdings
        self._driver = driver
        self._pool = pool
        self._head = b""
        self._claims: dict[str, bytes] = {}

    def describe_node(self, problems: Sequence[str]) -> None:
        offered = self._holdings.offer.value.devices.values()
        report = ClaimsReport(
            driver=self._driver,
            inventory_error=self._holdings.catalog.value.error,
            problems=problems,
        )
        for each in offered:
            self._add_device(report, each)
        self._head = report.SerializeToString(deterministic=True)
        metrics.PROBLEMS.set(len(problems))
        metrics.DEVICES.clear()
        for labels, count in Counter((o.resource.name, not o.fault) for o in offered).items():
            metrics.DEVICES.labels(labels[0], str(labels[1]).lower()).set(count)
        self.publish()

    def describe_claim(self, uid: str, record: Record | None) -> None:
        if not record or record.cleanup_error:
            self._claims.pop(uid, None)
            return
        report = ClaimsReport()
        claim = report.claims.add(namespace=record.claim.namespace, name=record.claim.name, uid=uid)
        for pod in record.pods:
            claim.pods.add(namespace=pod.namespace, name=pod.name, uid=pod.uid)
        for grant in record.grants:
            claim.devices.add(
                request=grant.request,
                resource=grant.resource,
                pool=self._pool,
                device=grant.device,
                share_id=grant.share_id,
                admin_access=grant.admin,
                cdi_names=self._holdings.specs.cdi_names(record, grant, self._holdings.offer.value),
            )
        self._claims[uid] = report.SerializeToString()

    def publish(self) -> None:
        if self._head:
            parts = b"".join([self._head, *self._claims.values()])
            self._reporter.publish(ClaimsReport.FromString(parts))

    def _add_device(self, report: ClaimsReport, offered: Offered) -> None:
        attributes = {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in offered.device.attributes.items()
        }
        for name in offered.replica_names:
            report.devices.add(
                resource=offered.resource.name,
                id=name,
                physical_id=offered.device.id,
                door=types_pb2.DOOR_DRA,
                healthy=not offered.fault,
                health_reason=offered.fault,
                numa_node=offered.device.numa_node,
                attributes=attributes,
                driver=self._driver,
                pool=self._pool,
            )
