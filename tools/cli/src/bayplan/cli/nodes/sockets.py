"""Reads the node that the command runs on, from its own sockets. It takes root."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace

from bayplan.cli.access import Access
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.aio.latest import changes_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import CommandError
from bayplan.common.inspection.pages import PageError, ask_kubelet
from bayplan.common.reports.reader import DEADLINE_SECONDS, ReportFollower, read_report
from bayplan.common.reports.view import FRESH, NODE_SERVICES, ReportView, report_socket
from bayplan.common.settings import NodeServiceSettings

KUBELET_POLL_SECONDS = 2.0
"""Kubelet has no watch. Where podresources runs, it is not asked at all."""


def has_sockets(access: Access) -> bool:
    return any(os.path.exists(report_socket(access.run_dir, name)) for name in NODE_SERVICES)


async def read_this_node(access: Access) -> NodeReports:
    try:
        views = await asyncio.gather(*(read_report(access.run_dir, s) for s in NODE_SERVICES))
    except PermissionError:
        raise CommandError(f"only root can read the sockets in {access.run_dir}") from None
    return await _this_node(access, dict(zip(NODE_SERVICES, views, strict=True)))


async def follow_this_node(access: Access, first: NodeReports) -> AsyncIterator[NodeReports]:
    """After every change, from the moment of `first` on."""
    followers = {service: ReportFollower(access.run_dir, service) for service in NODE_SERVICES}
    async with Supervisor() as tasks:
        for service, follower in followers.items():
            tasks.start(f"follow-{service}", follower.run)
        # A follower starts out stale, which must not be shown of a service that just answered.
        with suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE_SECONDS):
                for service, follower in followers.items():
                    if first.view(service).freshness == FRESH:
                        await follower.view.until(lambda view: view.report is not None)
        views = [follower.view for follower in followers.values()]
        async for _ in changes_of(*views, repeat_after=KUBELET_POLL_SECONDS):
            yield await _this_node(access, {s: each.view.value for s, each in followers.items()})


async def _this_node(access: Access, views: Mapping[str, ReportView]) -> NodeReports:
    named = (view.report.node for view in views.values() if view.report)
    node = NodeReports(next(named, NodeServiceSettings().node_name), views)
    if not node.is_incomplete:
        return node
    try:
        return replace(node, kubelet=await ask_kubelet(access.kubelet_dir))
    except PageError as error:
        return replace(node, silences={"kubelet": str(error)})
