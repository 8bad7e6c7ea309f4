"""Keeps the report's account of the node, and the service's readiness, current."""

from dataclasses import dataclass

from bayplan.common.aio.latest import Latest
from bayplan.common.readiness import Readiness
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.problems import Problems
from bayplan.dra_driver.report import ClaimsReporter
from bayplan.dra_driver.waking import changes_of


@dataclass
class Status:
    holdings: Holdings
    problems: Problems
    registered: Latest[bool]
    report: ClaimsReporter
    readiness: Readiness
    _awaited: frozenset[str] = frozenset()

    async def run(self) -> None:
        offer, catalog = self.holdings.offer, self.holdings.catalog
        async for _ in changes_of(offer, catalog, self.problems.by_topic, self.registered):
            self.update()

    def update(self) -> None:
        """With no DRA resource nothing is amiss, so the driver can ship to any cluster."""
        self.problems.set("attributes", *self.holdings.offer.value.problems)
        in_use = bool(self.holdings.catalog.value.entries)
        self.report.describe_node(list(self.problems) if in_use else [])
        awaited: set[str] = set()
        if in_use:
            topics = self.problems.by_topic.value
            awaited.update(topics.get("cluster", ()), topics.get("kubelet", ()))
            # In a rolling update, the old instance must stay until kubelet knows this one.
            if not self.registered.value:
                awaited.add("kubelet to register the driver")
        for condition in awaited | self._awaited:
            self.readiness.set(condition, met=condition not in awaited)
        self._awaited = frozenset(awaited)
