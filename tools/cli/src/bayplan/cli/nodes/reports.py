"""All that is known of one node. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import FRESHNESS_UNSPECIFIED
from bayplan.common.reports.view import (
    FRESH,
    NODE_SERVICES,
    NOT_DEPLOYED,
    STALE,
    ReportView,
)
from bayplan.node.holdings.from_reports import node_holdings


@dataclass(frozen=True)
class NodeReports:
    name: str
    views: Mapping[str, ReportView]
    state: NodeState = field(default_factory=NodeState)
    """All that the informer said. Empty for a node that was read from its sockets."""

    def view(self, service: str) -> ReportView:
        view = self.views.get(service, ReportView())
        # A stopped service takes its socket along, but podresources remembers that it ran.
        witness = self.views.get("podresources", ReportView()).report
        remembered = witness and witness.holdings.sources.get(service) in (FRESH, STALE)
        return ReportView(STALE) if view.freshness == NOT_DEPLOYED and remembered else view

    def report(self, service: str) -> Report:
        return self.view(service).report or Report()

    @property
    def knows_holders(self) -> bool:
        """Only podresources can say who holds a device."""
        return self.view("podresources").report is not None

    @cached_property
    def holdings(self) -> HoldingsReport:
        return node_holdings(self.views)

    @property
    def stale(self) -> list[str]:
        """The services, and the sources of podresources, that have stopped answering."""
        states = {**self.holdings.sources, **{s: self.view(s).freshness for s in self.views}}
        return sorted(name for name, freshness in states.items() if freshness == STALE)

    @property
    def missing(self) -> list[str]:
        return [name for name in NODE_SERVICES if self.view(name).freshness == NOT_DEPLOYED]

    @property
    def unknown(self) -> list[str]:
        """An informer without Redis can say nothing of the reports."""
        return [s for s in NODE_SERVICES if self.view(s).freshness == FRESHNESS_UNSPECIFIED]

    @property
    def caveats(self) -> list[str]:
        """Why what is shown of this node may be wrong or incomplete."""
        caveats = [f"{name} is stale: what is shown is its last word" for name in self.stale]
        if self.unknown:
            caveats.append("the informer cannot read the reports; `bayplan doctor` says why")
        elif not self.knows_holders:
            caveats.append("podresources has no report, so devices and their holders are unknown")
        return caveats
