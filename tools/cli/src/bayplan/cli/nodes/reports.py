"""All that is known of one node. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import FRESHNESS_UNSPECIFIED, PodRef
from bayplan.common.inspection.pages import KubeletAnswers
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED, STALE, ReportView
from bayplan.node.holdings.from_reports import node_holdings
from bayplan.wire import podresources_v1_pb2 as v1


@dataclass(frozen=True)
class NodeReports:
    """Joins one node's reports with what the cluster says of it, and tells which are missing."""

    name: str
    views: Mapping[str, ReportView]
    state: NodeState = field(default_factory=NodeState)
    """What the cluster says of the node. Empty where no cluster was asked."""
    kubelet: KubeletAnswers | None = None
    """Asked for only where podresources has no report."""
    pods: Sequence[Pod] = ()
    """From the API server, where there is no informer."""
    silences: Mapping[str, str] = field(default_factory=dict)
    """Why a service, or "kubelet", gave no answer."""
    turned_off: frozenset[str] = frozenset()
    """The services that are not meant to run here, whatever is still remembered of them."""

    def view(self, service: str) -> ReportView:
        if service in self.turned_off:
            return ReportView()
        view = self.views.get(service, ReportView())
        # A stopped service takes its socket along, but podresources remembers that it ran.
        witness = self.views.get("podresources", ReportView()).report
        remembered = witness and witness.holdings.sources.get(service) in (FRESH, STALE)
        return ReportView(STALE) if view.freshness == NOT_DEPLOYED and remembered else view

    def report(self, service: str) -> Report:
        return self.view(service).report or Report()

    @property
    def plugin(self) -> DevicesReport:
        return self.report("device-plugin").devices

    @property
    def dra(self) -> ClaimsReport:
        return self.report("dra-driver").claims

    @property
    def orm(self) -> PlacementsReport:
        return self.report("orm").placements

    @property
    def ready(self) -> bool | None:
        """The Node's Ready condition; None where no cluster was asked."""
        return self.state.ready if self.state.name else None

    @property
    def knows_holders(self) -> bool:
        """Only kubelet can say who holds a device plugin's devices."""
        return self.view("podresources").report is not None or self.kubelet is not None

    @cached_property
    def holdings(self) -> HoldingsReport:
        views = {name: view for name, view in self.views.items() if name not in self.turned_off}
        if self.kubelet is None:
            return node_holdings(views, self.pods)
        return node_holdings(
            views,
            self.pods,
            listed=v1.ListPodResourcesResponse.FromString(self.kubelet.listed),
            totals=v1.AllocatableResourcesResponse.FromString(self.kubelet.allocatable),
        )

    def waits(self, pod: PodRef) -> bool:
        """Whether it holds its devices without having them, since an interface cannot be moved."""
        items = self.report("dra-driver").attention
        return any(each.kind == "interface-not-moved" and each.pod == pod for each in items)

    @property
    def fresh(self) -> list[str]:
        return [name for name in NODE_SERVICES if self.view(name).freshness == FRESH]

    @property
    def stale(self) -> list[str]:
        """The services, and those whom they ask, that have stopped answering."""
        states = {
            **self.holdings.sources,
            **dict.fromkeys(self.silences, STALE),
            **{
                service: self.view(service).freshness for service in {*self.views, *self.turned_off}
            },
        }
        return sorted(name for name, freshness in states.items() if freshness == STALE)

    @property
    def missing(self) -> list[str]:
        return [name for name in NODE_SERVICES if self.view(name).freshness == NOT_DEPLOYED]

    @property
    def unknown(self) -> list[str]:
        """An informer without Redis can say nothing of the reports."""
        return [s for s in NODE_SERVICES if self.view(s).freshness == FRESHNESS_UNSPECIFIED]

    @property
    def deployed(self) -> list[str]:
        return [name for name in NODE_SERVICES if self.view(name).freshness in (FRESH, STALE)]

    @property
    def is_incomplete(self) -> bool:
        """Whether asking the node itself could tell more."""
        return bool(self.unknown or (self.deployed and not self.knows_holders))

    @cached_property
    def caveats(self) -> list[str]:
        """Why what is shown of this node may be wrong or incomplete."""
        if self.ready is False:
            return ["the node is NotReady, so what is shown of it may be out of date"]
        caveats = [
            f"{name} is stale: what is shown is its last report"
            if name not in self.silences or self.view(name).report
            else f"{name} does not answer, so what it knows is missing"
            for name in self.stale
        ]
        if self.unknown:
            caveats.append("the informer cannot read the reports; `bayplan doctor` says why")
        elif self.is_incomplete:
            caveats.append("kubelet could not be asked, so some devices' holders are unknown")
        return caveats
