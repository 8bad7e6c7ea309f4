"""A service that was turned off is not blamed for its silence, and one that should run still is."""

import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.cli.access import Access
from bayplan.cli.doctor import cluster
from bayplan.cli.nodes import reading
from bayplan.cli.nodes.attention import needing_attention
from bayplan.cli.nodes.installation import NAME_LABEL, Installation
from bayplan.common.kube.resources import PODS, Resource
from bayplan.common.reports.view import FRESH, STALE
from testkit.holdings import placement, placements
from testkit.sandbox import pod

DAEMON_SETS = Resource("apps", "v1", "daemonsets")


@pytest.fixture
async def installation(kube, monkeypatch):
    """podresources runs. It and the informer still remember the ORM, whose pod has gone."""
    namespace = f"off-{uuid.uuid4().hex[:8]}"
    await kube.create(Resource("", "v1", "namespaces"), {"metadata": {"name": namespace}})
    installation = Installation(kube, namespace)
    await add_daemon_set(installation, "podresources", pods=1)
    own = pod("podresources", nodeName=namespace)
    own["metadata"] |= {"namespace": namespace, "labels": {NAME_LABEL: "bayplan-podresources"}}
    await kube.create(PODS, own)

    state = NodeState(name=namespace, ready=True)
    holdings = HoldingsReport(sources={"kubelet": FRESH, "orm": STALE})
    state.reports.add(service="podresources", freshness=FRESH, report=Report(holdings=holdings))
    last = Report(placements=placements(placement("pinned", [2])))
    state.reports.add(service="orm", freshness=STALE, report=last)

    @asynccontextmanager
    async def informer(*_):
        async def nodes(_):
            return [state]

        yield SimpleNamespace(nodes=nodes)

    monkeypatch.setattr(reading, "_informer", informer)
    yield installation
    path = PODS.path("podresources", namespace=namespace)
    await kube.request("DELETE", path, query={"gracePeriodSeconds": "0"})


async def add_daemon_set(installation, service, *, pods, wanted=1):
    name, namespace = f"bayplan-{service}", installation.namespace
    labels = {NAME_LABEL: name}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "a", "image": "a"}]},
    }
    spec = {"selector": {"matchLabels": labels}, "template": template}
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    await installation.kube.create(DAEMON_SETS, {"metadata": metadata, "spec": spec})
    status = {"status": {"desiredNumberScheduled": wanted, "currentNumberScheduled": pods}}
    await installation.kube.patch(
        DAEMON_SETS, name, status, namespace=namespace, subresource="status"
    )


@pytest.mark.parametrize("elsewhere", [False, True], ids=["removed", "only on other nodes"])
async def test_a_service_that_is_off_is_neither_blamed_nor_shown(installation, elsewhere):
    if elsewhere:
        await add_daemon_set(installation, "orm", pods=1)
    [node] = (await reading.look_at_cluster(installation, Access())).nodes
    assert (needing_attention([node]), node.caveats) == ([], [])
    assert (node.deployed, list(node.orm.pods)) == (["podresources"], [])
    assert [each async for each in cluster.check_daemon_sets(installation)] == []


async def test_a_service_whose_pods_cannot_be_made_is_blamed(installation):
    await add_daemon_set(installation, "orm", pods=0)
    [node] = (await reading.look_at_cluster(installation, Access())).nodes
    assert [each.message for each in needing_attention([node])] == ["orm has stopped reporting"]
    [finding] = [each async for each in cluster.check_daemon_sets(installation)]
    assert (finding.level, finding.message) == ("fault", "orm has no pod on 1 node that it is for")
    assert "describe daemonset/bayplan-orm" in finding.fix
