"""The report counts replicas as the scheduler does."""

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.cli.nodes.figures import resource_figures
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.node.holdings.counting import units
from testkit.dra import SERIAL, serial


async def counts(rig):
    node = NodeReports("n", {"dra-driver": ReportView(FRESH, Report(claims=await rig.report()))})
    [figures] = resource_figures(node, full=set())
    assert sum(each.count for each in units(node.holdings)) == figures.total
    assert sum(each.count * each.free for each in units(node.holdings)) == figures.free
    return figures.total, figures.held, figures.free


async def test_a_claim_on_several_replicas_counts_as_that_many(rig):
    rig.offer(SERIAL | {"replicas": 4, "paths": ["/dev/ttyS0"]})
    share = {"device": serial(0), "shareID": "0" * 8 + "-0000" * 3 + "-" + "0" * 12}
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(share | {"consumedCapacity": {"replicas": "3"}}))
        assert await counts(rig) == (4, 3, 1)


async def test_one_replica_that_two_pods_share_counts_once(rig):
    rig.offer(SERIAL | {"replicas": 4, "paths": ["/dev/ttyS0"]})
    pods = [{"metadata": {"name": name, "uid": name}} for name in "ab"]
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(serial(0), pods=pods))
        assert await counts(rig) == (4, 1, 3)
