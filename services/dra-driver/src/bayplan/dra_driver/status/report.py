"""The driver's report, kept in serialised parts: a Prepare encodes only its own claim."""

from collections import Counter

from bayplan.api.report.v1 import types_pb2
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.dra.helper import Helper
from bayplan.dra_driver import metrics
from bayplan.dra_driver.offer import Offered
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Record
from bayplan.hardware.catalog import Catalog


class ClaimsReporter:
    def __init__(
        self, reporter: Reporter, helper: Helper, prepared: PreparedClaims, catalog: Latest[Catalog]
    ) -> None:
        self._reporter = reporter
        self._helper = helper
        self._prepared = prepared
        self._catalog = catalog
        self._node = b""
        self._claims: dict[str, tuple[Record, bytes]] = {}
        self._describe_node()

    async def run(self) -> None:
        async for _ in changes_of(
            self._prepared.offer, self._catalog, self._helper.problems.by_topic
        ):
            self._describe_node()

    def publish(self) -> None:
        self._claims = {
            uid: known
            if (known := self._claims.get(uid)) and known[0] is record
            else self._claim(record)
            for uid, record in self._prepared.records.items()
            if not record.cleanup_error
        }
        report = ClaimsReport.FromString(
            b"".join([self._node, *(encoded for _, encoded in self._claims.values())])
        )
        # A device that has gone stays in the report for as long as a claim holds it.
        for grant, fault in self._prepared.absent():
            report.devices.add(
                resource=grant.resource,
                id=grant.device,
                physical_id=grant.physical_id,
                door=types_pb2.DOOR_DRA,
                health_reason=fault,
                driver=self._helper.name,
                pool=self._helper.pool,
            )
        self._reporter.publish(report)

    def _describe_node(self) -> None:
        """With no DRA resource nothing is amiss, so the driver can ship to any cluster."""
        offer, catalog = self._prepared.offer.value, self._catalog.value
        self._helper.problems.set("attributes", *offer.problems)
        problems = list(self._helper.problems) if catalog.entries else []
        report = ClaimsReport(
            driver=self._helper.name, inventory_error=catalog.error, problems=problems
        )
        for each in offer.devices.values():
            self._add_device(report, each)
        self._node = report.SerializeToString(deterministic=True)
        self._reporter.set_attention("driver", (attention("service-degraded", p) for p in problems))
        metrics.PROBLEMS.set(len(problems))
        metrics.DEVICES.clear()
        counts = Counter((each.resource.name, not each.fault) for each in offer.devices.values())
        for (resource, healthy), count in counts.items():
            metrics.DEVICES.labels(resource, str(healthy).lower()).set(count)
        self.publish()

    def _claim(self, record: Record) -> tuple[Record, bytes]:
        report, ref = ClaimsReport(), record.claim
        claim = report.claims.add(namespace=ref.namespace, name=ref.name, uid=ref.uid)
        for pod in record.pods:
            claim.pods.add(namespace=pod.namespace, name=pod.name, uid=pod.uid)
        for grant in record.grants:
            claim.devices.add(
                request=grant.request,
                resource=grant.resource,
                pool=self._helper.pool,
                device=grant.device,
                share_id=grant.share_id,
                admin_access=grant.admin,
                cdi_names=self._prepared.cdi_names(record, grant),
            )
        return record, report.SerializeToString()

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
                driver=self._helper.name,
                pool=self._helper.pool,
            )
