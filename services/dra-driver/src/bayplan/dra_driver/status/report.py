"""The driver's report, kept in serialised parts: a Prepare encodes only its own claim."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, islice

from bayplan.api.report.v1 import types_pb2
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import Device, DevicePart
from bayplan.common.aio.latest import Latest, changes_of, versions_of
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.dra.helper import Helper
from bayplan.dra_driver import metrics
from bayplan.dra_driver.limits.means import Enforcement
from bayplan.dra_driver.offer import Offered, replica_name
from bayplan.dra_driver.state.prepared import ABSENT, PreparedClaims
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.dra_driver.status.availability import listed_groups, listed_shares, room_on
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.catalog.attention import catalog_attention
from bayplan.hardware.device import attribute_text
from bayplan.hardware.division import why_no_groups
from bayplan.node.holdings.counting import MAX_LISTED_IDS
from bayplan.node.ledger.records import DeviceKey


class ClaimsReporter:
    """Keeps the report, its attention items and the gauges in step with the driver's state."""

    def __init__(
        self, reporter: Reporter, helper: Helper, prepared: PreparedClaims, catalog: Latest[Catalog]
    ) -> None:
        self.enforcement: Latest[Mapping[DeviceKey, Enforcement]] = Latest({})
        """Set by whatever enforces the GPUs' shares."""
        self._reporter = reporter
        self._helper = helper
        self._prepared = prepared
        self._catalog = catalog
        self._node = b""
        self._devices: dict[str, bytes] = {}
        self._groups = b""
        self._held: dict[str, list[Grant]] = {}
        """By device: the grants that its part was encoded with."""
        self._compact = False
        self._claims: dict[str, tuple[Record, bytes]] = {}

    async def run(self) -> None:
        of_node = (
            self._prepared.offer,
            self._catalog,
            self._helper.problems.by_topic,
            self.enforcement,
        )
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
        offer, regroup = self._prepared.offer.value, not self._groups
        for name in {*self._held, *self._prepared.held_devices()}:
            held = [grant for _, grant in self._prepared.holders(name) if not grant.admin]
            if held != self._held.get(name, []) and (offered := offer.devices.get(name)):
                self._held[name], self._devices[name] = held, self._device(offered, held)
                regroup = True
        if regroup:
            self._groups = self._describe_groups()
        claims = (encoded for _, encoded in self._claims.values())
        parts = [self._node, *self._devices.values(), self._groups, *claims]
        report = ClaimsReport.FromString(b"".join(parts))
        for grants in self._no_longer_offered():
            present = (offer.devices.get(each.physical_name) for each in grants)
            fault = next(filter(None, (each.loss if each else ABSENT for each in present)), "")
            report.devices.add(
                resource=grants[0].asked_for,
                id=grants[0].entry,
                parts=[_part(*each.key) for each in grants if each.memory or each.group],
                physical_id="+".join(each.physical_id for each in grants),
                door=types_pb2.DOOR_DRA,
                healthy=not fault,
                health_reason=fault,
                driver=self._helper.name,
                pool=self._helper.pool,
            )
        self._reporter.publish(report)

    def _no_longer_offered(self) -> Iterable[Sequence[Grant]]:
        """The grants of each entry that is reported only because a claim still holds it."""
        entries = {grant.entry: [grant] for grant, _ in self._prepared.absent()}
        offered = self._prepared.offer.value.groups
        for record in self._prepared.records.values():
            for name in {grant.group for grant in record.grants if grant.group} - offered.keys():
                entries[name] = next(each for each in record.entries if each[0].group == name)
        return entries.values()

    def _describe_node(self) -> None:
        """Encodes the devices and problems. With no DRA resource there can be no problem."""
        offer, catalog = self._prepared.offer.value, self._catalog.value
        self._helper.problems.set("attributes", *offer.problems)
        problems = list(self._helper.problems) if catalog.entries else []
        entries = catalog.entries
        reasons = catalog.unmatched | {
            name: why_no_groups(each.resource, entries.values())
            for name, each in entries.items()
            if each.resource.together
        }
        unmatched = {name: reason for name, reason in reasons.items() if reason}
        report = ClaimsReport(driver=self._helper.name, unmatched=unmatched)
        limits = sorted(self.enforcement.value.items())
        for key, (by, reason) in limits:
            report.memory_limits.add(
                resource=key.resource, id=key.id, enforced_by=by, reason=reason
            )
        counted = (_only_counted(key, reason) for key, (by, reason) in limits if by == "counted")
        self._reporter.set_attention("limits", counted)
        self._node = report.SerializeToString(deterministic=True)
        self._compact = sum(each.replicas for each in offer.devices.values()) > MAX_LISTED_IDS
        self._devices = {name: self._device(each, []) for name, each in offer.devices.items()}
        self._held, self._groups = {}, b""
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
        for grants in record.entries:
            grant = grants[0]
            claim.devices.add(
                request=grant.request,
                resource=grant.asked_for,
                pool=self._helper.pool,
                device=grant.entry,
                share_id=grant.share_id,
                admin_access=grant.admin,
                cdi_names=[name for g in grants for name in self._prepared.cdi_names(record, g)],
            )
        return record, report.SerializeToString()

    def _device(self, offered: Offered, grants: Sequence[Grant]) -> bytes:
        """An id for each replica and share. Of free replicas, a compact report lists only one."""
        report, held = ClaimsReport(), Counter[str]()
        for grant in grants:
            if not (grant.memory or grant.group):
                held[grant.entry] += grant.replicas
        unheld = max(offered.replicas - held.total(), 0)
        free = min(room_on(offered, grants) // offered.amount(), unheld)
        numbered = (replica_name(offered.name, number) for number in count())
        names = (name for name in numbered if name not in held)
        spare = list(islice(names, min(free, 1) if self._compact else free))
        taken = list(islice(names, unheld - free))
        for name in sorted([*held, *spare, *taken], key=lambda name: (len(name), name)):
            device = self._add(report, offered, name, held=name in held)
            device.taken, device.extra_held = name in taken, max(held[name] - 1, 0)
            device.unlisted_ids = free - len(spare) if spare[:1] == [name] else 0
        held_shares = {grant.device for grant in grants if grant.memory}
        for name, size, is_taken in listed_shares(offered, grants):
            device = self._add(report, offered, name, held=name in held_shares)
            device.resource = offered.resource.share_name(size).name
            device.taken, device.memory_bytes = is_taken, size
            device.parts.append(_part(*offered.key))
        return report.SerializeToString(deterministic=True)

    def _add(self, report: ClaimsReport, offered: Offered, name: str, *, held: bool) -> Device:
        fault = offered.loss if held else offered.obstacle
        return report.devices.add(
            resource=offered.resource.name,
            id=name,
            physical_id=offered.device.id,
            door=types_pb2.DOOR_DRA,
            healthy=not fault,
            health_reason=fault,
            numa_node=offered.device.numa_node,
            attributes={key: attribute_text(v) for key, v in offered.device.attributes.items()},
            hardware=sorted(offered.device.hardware),
            withheld=offered.withheld,
            driver=self._helper.name,
            pool=self._helper.pool,
        )

    def _describe_groups(self) -> bytes:
        report, offer = ClaimsReport(), self._prepared.offer.value
        grants = [grant for held in self._held.values() for grant in held]
        held_groups = {grant.group for grant in grants}
        for resource in dict.fromkeys(group.resource.name for group in offer.groups.values()):
            own = [group for group in offer.groups.values() if group.resource.name == resource]
            for group, taken in listed_groups(offer, own, grants):
                loss = next(filter(None, (each.loss for each in group.members)), "")
                fault = loss if group.name in held_groups else group.obstacle
                [numa_node, *others] = {each.device.numa_node for each in group.members}
                report.devices.add(
                    resource=resource,
                    id=group.name,
                    physical_id=group.id,
                    door=types_pb2.DOOR_DRA,
                    healthy=not fault,
                    health_reason=fault,
                    numa_node=None if others else numa_node,
                    hardware=sorted(
                        name for each in group.members for name in each.device.hardware
                    ),
                    driver=self._helper.name,
                    pool=self._helper.pool,
                    taken=taken,
                    parts=[_part(*each.key) for each in group.members],
                )
        return report.SerializeToString(deterministic=True)


def _only_counted(key: DeviceKey, reason: str) -> types_pb2.Attention:
    message = (
        f"the shares of {key.id} of {key.resource} are only counted, so one pod can take "
        f"another's memory: {reason}"
    )
    return attention("limit-not-enforced", message, resource=key.resource, id=key.id)


def _part(resource: str, physical_id: str) -> DevicePart:
    return DevicePart(resource=resource, physical_id=physical_id)
