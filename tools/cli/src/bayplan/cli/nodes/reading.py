"""The nodes' reports: from the informer, or on a node from its own sockets."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.cli.access import Access, CommandError
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import warn
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import backoff
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.reports.reader import DEADLINE_SECONDS, ReportFollower, read_report
from bayplan.common.reports.view import (
    FRESH,
    NODE_SERVICES,
    ReportView,
    report_socket,
)
from bayplan.common.settings import NodeServiceSettings
from bayplan.informer.client import UnreachableError, connect_informer


async def read_nodes(
    access: Access, name: str = "", *, watch: bool = False
) -> AsyncIterator[list[NodeReports]]:
    """One node or all: once, or with `watch` after every change. Raises CommandError."""
    if credentials := access.credentials():
        try:
            async with KubeClient(credentials) as kube:
                async for states in _from_informer(kube, access, name, watch):
                    yield from_informer(states)
            return
        except UnreachableError as error:
            if access.names_a_cluster or not has_sockets(access.run_dir):
                raise
            warn(f"{error}; showing this node alone, from its sockets")
    async for node in _from_sockets(access, watch):
        if name not in ("", node.name):
            raise CommandError(f"this is node {node.name}; only the informer knows {name}")
        yield [node]


def from_informer(states: Iterable[NodeState]) -> list[NodeReports]:
    return [
        NodeReports(
            state.name,
            {
                each.service: ReportView(
                    each.freshness, each.report if each.HasField("report") else None
                )
                for each in state.reports
            },
            state,
        )
        for state in sorted(states, key=lambda state: state.name)
    ]


async def _from_informer(
    kube: KubeClient, access: Access, name: str, watch: bool
) -> AsyncIterator[list[NodeState]]:
    """A watch that has begun outlives its token and its replica."""
    begun, failures = False, 0
    while True:
        try:
            async with connect_informer(kube, direct=not access.context) as informer:
                if not begun:
                    yield await informer.nodes(name)
                if not watch:
                    return
                begun = True
                async for states in informer.watch(name):
                    failures = 0
                    yield states
        except UnreachableError as error:
            if not begun:
                raise
            if (failures := failures + 1) == 2:
                warn(f"{error}; what is shown may be out of date until it is back")
            await asyncio.sleep(backoff(failures, first=0.5))


def has_sockets(run_dir: Path) -> bool:
    return any(os.path.exists(report_socket(run_dir, service)) for service in NODE_SERVICES)


async def read_this_node(run_dir: Path) -> NodeReports:
    try:
        views = await asyncio.gather(*(read_report(run_dir, name) for name in NODE_SERVICES))
    except PermissionError:
        raise CommandError(f"only root can read the sockets in {run_dir}") from None
    return _this_node(dict(zip(NODE_SERVICES, views, strict=True)))


async def _from_sockets(access: Access, watch: bool) -> AsyncIterator[NodeReports]:
    node = await read_this_node(access.run_dir)
    if len(node.missing) == len(NODE_SERVICES):
        advice = "" if access.local else ", and no cluster is configured; pass --kubeconfig"
        raise CommandError(f"no bayplan service has a socket in {access.run_dir}{advice}")
    yield node
    if not watch:
        return
    followers = {service: ReportFollower(access.run_dir, service) for service in NODE_SERVICES}
    changes = Latest(None)

    async def relay(follower: ReportFollower) -> None:
        async for _ in follower.view.watch():
            changes.touch()

    async with Supervisor() as tasks:
        for service, follower in followers.items():
            tasks.start(f"follow-{service}", follower.run)
            tasks.start("relay-changes", partial(relay, follower))
        # A follower starts out stale, which must not be shown of a service that just answered.
        with suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE_SECONDS):
                for service, follower in followers.items():
                    if node.view(service).freshness == FRESH:
                        await follower.view.until(lambda view: view.report is not None)
        async for _ in changes.watch():
            yield _this_node({service: each.view.value for service, each in followers.items()})


def _this_node(views: Mapping[str, ReportView]) -> NodeReports:
    named = (view.report.node for view in views.values() if view.report)
    return NodeReports(next(named, NodeServiceSettings().node_name), views)
