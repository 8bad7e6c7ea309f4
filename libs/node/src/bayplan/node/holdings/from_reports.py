"""Who holds what, for a reader that has only a node's reports."""

from collections.abc import Iterable, Mapping

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.kube.objects import Key, Pod
from bayplan.common.reports.view import ReportView
from bayplan.node.claims import claim_names
from bayplan.node.holdings.merge import Knowledge, MergedNode
from bayplan.node.holdings.report import holdings_report
from bayplan.node.pods import PodIndex
from bayplan.wire import podresources_v1_pb2 as v1


def report_of(views: Mapping[str, ReportView], service: str) -> Report:
    """The last one seen, even if stale: what a stopped service gave out is still held."""
    return views.get(service, ReportView()).report or Report()


def node_holdings(
    views: Mapping[str, ReportView],
    pods: Iterable[Pod] = (),
    listed: v1.ListPodResourcesResponse | None = None,
    totals: v1.AllocatableResourcesResponse | None = None,
) -> HoldingsReport:
    """podresources' report if there is one. Otherwise the same merge, of what is at hand.

    Without the node's `pods`, a claim cannot be put down to a container. Without kubelet's
    answers, `listed` and `totals`, only what the reports name is known to be held.
    """
    if (merged := report_of(views, "podresources")).HasField("holdings"):
        return merged.holdings
    placements = report_of(views, "orm").placements
    knowledge = Knowledge(
        pods={pod.key: pod for pod in PodIndex(pods)},
        placements=placements,
        claims=report_of(views, "dra-driver").claims,
        devices=report_of(views, "device-plugin").devices,
        machine=placements.machine,
    )
    entries = listed.pod_resources if listed else _as_kubelet_would_list(knowledge)
    return holdings_report(MergedNode(knowledge, entries, totals))


def _as_kubelet_would_list(knowledge: Knowledge) -> list[v1.PodResources]:
    listed: dict[Key, v1.PodResources] = {}

    def container(pod: Key, name: str) -> v1.ContainerResources:
        entry = listed.setdefault(pod, v1.PodResources(namespace=pod.namespace, name=pod.name))
        found = next((each for each in entry.containers if each.name == name), None)
        return found or entry.containers.add(name=name)

    for placement in knowledge.placements.pods:
        for each in placement.containers:
            if placement.admitted and not each.init:
                container(Key(placement.pod.namespace, placement.pod.name), each.name)
    prepared = {Key(claim.namespace, claim.name) for claim in knowledge.claims.claims}
    for key, pod in knowledge.pods.items():
        if any(Key(key.namespace, name) in prepared for name in claim_names(pod)):
            for spec in pod.lasting_containers:
                container(key, spec.name)
    for claim in knowledge.claims.claims if not knowledge.pods else ():
        for key in {Key(ref.namespace, ref.name) for ref in claim.pods} - listed.keys():
            container(key, "")
    return [listed[key] for key in sorted(listed)]
