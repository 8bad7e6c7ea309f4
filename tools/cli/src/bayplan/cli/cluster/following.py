"""Reads the nodes' reports and the cluster's facts side by side."""

import asyncio
import time
from collections.abc import AsyncGenerator

from bayplan.cli.access import Access
from bayplan.cli.cluster.facts import ClusterFacts, read_facts
from bayplan.cli.nodes.reading import POLL_SECONDS, read_nodes
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.kube.client import KubeClient


async def read_status(
    access: Access, name: str, *, watch: bool
) -> AsyncGenerator[tuple[list[NodeReports], ClusterFacts], None]:
    """Once, or with `watch` at each change of a report and every few seconds."""
    changes = read_nodes(access, name, watch=watch)
    change = asyncio.ensure_future(anext(changes, None))
    try:
        facts = await _facts(access, name)
        nodes, is_taken = await change, True
        while nodes is not None:
            yield nodes, facts
            if is_taken:
                change = asyncio.ensure_future(anext(changes, None))
            # A pod's wait grows too long with no change on any node.
            if is_taken := bool((await asyncio.wait([change], timeout=POLL_SECONDS))[0]):
                nodes = change.result()
            if nodes is not None and time.time() - facts.time >= POLL_SECONDS:
                facts = await _facts(access, name)
    finally:
        await cancel_all([change])


async def _facts(access: Access, name: str) -> ClusterFacts:
    if not (credentials := access.credentials()):
        return ClusterFacts()
    async with KubeClient(credentials) as kube:
        return await read_facts(kube, name)
