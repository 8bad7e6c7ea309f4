"""The driver's report, kept in serialised parts: a Prepare encodes only its own claim."""

from collections import Counter
from itertools import count, islice

from bayplan.api.report.v1 import types_pb2
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.common.aio.latest import Latest, changes_of, versions_of
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.dra.helper import Helper
from bayplan.dra_driver import metrics
from bayplan.dra_driver.offer import Offered, replica_name
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Record
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.catalog.attention import catalog_attention
from bayplan.hardware.device import attribute_text
from bayplan.node.holdings.counting import MAX_LISTED_IDS


class ClaimsReporter:
    def __init__(
        self, reporter: Reporter, helper: Helper, prepared: PreparedClaims, catalog: Latest[Catalog]
    ) -> None:
        self._reporter = reporter
        self._helper = helper
        self._prepared = prepared
        self._catalog = catalog
        self._node = b""
        self._devices: dict[str, bytes] = {}
        self._held: dict[str, Counter[str]] = {}
        """Of each device whose part depends on them: the replicas held, by entry."""
        self._compact = False
        self._claims: dict[str, tuple[Record, bytes]] = {}

    async def run(self) -> None:
        of_node = self._prepared.offer, self._catalog, self._helper.problems.by_topic
        described = None
        async for _ in changes_of(self._prepared.changed, *of_node):
            if described != (described := versions_of(*of_node)):
                self._describe_node()
            self.publish()

    def publish(self) -> None:
        self._claims = {
            uid: known
            if (known := self._claims.get(uid)) and known[0] is record
            else self._claim(record)
            for uid, record in self._prepared.records.items()
            if not record.cleanup_error
        }
        for name, before in self._held.items():
            held = Counter[str]()
            for holder in self._prepared.holders(name):
                if not holder.grant.admin:
                    held[holder.grant.device] += holder.grant.replicas
            if held != before and (offered := self._prepared.offer.value.devices.get(name)):
                self._held[name], self._devices[name] = held, self._device(offered, held)
        claims = (encoded for _, encoded in self._claims.values())
        report = ClaimsReport.FromString(b"".join([self._node, *self._devices.values(), *claims]))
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
        """Encodes the devices and problems. With no DRA resource there can be no problem."""
        offer, catalog = self._prepared.offer.value, self._catalog.value
        self._helper.problems.set("attributes", *offer.problems)
        problems = list(self._helper.problems) if catalog.entries else []
        report = ClaimsReport(driver=self._helper.name, unmatched=catalog.unmatched)
        self._node = report.SerializeToString(deterministic=True)
        self._compact = sum(each.replicas for each in offer.devices.values()) > MAX_LISTED_IDS
        self._devices = {
            name: self._device(each, Counter()) for name, each in offer.devices.items()
        }
        self._held = {
            n: Counter() for n, d in offer.devices.items() if d.replicas > 1 or d.obstacle != d.loss
        }
        self._reporter.set_inventory_digest(catalog.in_force.digest)
        self._reporter.set_attention("catalog", catalog_attention(catalog))
        self._reporter.set_attention("driver", (attention("service-degraded", p) for p in problems))
        metrics.PROBLEMS.set(len(problems))
        metrics.DEVICES.clear()
        counts = Counter((each.resource.name, not each.fault) for each in offer.devices.values())
        for (resource, healthy), number in counts.items():
            metrics.DEVICES.labels(resource, str(healthy).lower()).set(number)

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

    def _device(self, offered: Offered, held: Counter[str]) -> bytes:
        """An id for each replica; in a compact report, only the held ones and one that is free."""
        report, free = ClaimsReport(), max(offered.replicas - held.total(), 0)
        names = (replica_name(offered.name, number) for number in count())
        spare = list(
            islice((n for n in names if n not in held), min(free, 1) if self._compact else free)
        )
        attributes = {name: attribute_text(v) for name, v in offered.device.attributes.items()}
        for name in sorted([*held, *spare], key=lambda name: (len(name), name)):
            fault = offered.loss if name in held else offered.obstacle
            report.devices.add(
                resource=offered.resource.name,
                id=name,
                physical_id=offered.device.id,
                door=types_pb2.DOOR_DRA,
                healthy=not fault,
                health_reason=fault,
                numa_node=offered.device.numa_node,
                attributes=attributes,
                hardware=sorted(offered.device.hardware),
                driver=self._helper.name,
                pool=self._helper.pool,
                extra_held=max(held[name] - 1, 0),
                unlisted_ids=free - len(spare) if spare[:1] == [name] else 0,
            )
        return report.SerializeToString(deterministic=True)
