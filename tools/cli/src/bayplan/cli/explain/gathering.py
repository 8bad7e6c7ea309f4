"""Gathers what an explanation needs, from whatever can be reached."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from bayplan.cli.access import Access, CommandError
from bayplan.cli.explain.lookup import PodFacts, look_up_pod, pod_in_reports
from bayplan.cli.explain.story import Explanation, explain_pod
from bayplan.cli.nodes.reading import has_sockets, read_nodes
from bayplan.cli.output import warn
from bayplan.common.kube.client import ApiError, KubeClient

WATCH_PAUSE_SECONDS = 0.5
"""A busy cluster changes all the time, and each look at the pod costs the API server calls."""


async def explanations(
    access: Access, name: str, *, namespace: str | None, everywhere: bool, watch: bool
) -> AsyncIterator[Explanation]:
    """With neither `namespace` nor `everywhere`: the context's namespace, or on a node, any."""
    wanted = None if everywhere else namespace
    if credentials := access.credentials():
        scope = None if everywhere else namespace or credentials.namespace or "default"
        async with KubeClient(credentials) as kube:
            try:
                facts = await look_up_pod(kube, scope, name)
            except ApiError as error:
                if error.status or access.names_a_cluster or not has_sockets(access.run_dir):
                    raise
                warn(f"{error}; showing what this node knows")
            else:
                async for explanation in _with_cluster(access, kube, facts, watch):
                    yield explanation
                return
    async for nodes in read_nodes(replace(access, local=True), watch=watch):
        yield explain_pod(pod_in_reports(nodes, wanted, name), nodes)


async def _with_cluster(
    access: Access, kube: KubeClient, facts: PodFacts, watch: bool
) -> AsyncIterator[Explanation]:
    begun = False
    try:
        # A pod with no node yet is compared with all of them.
        async for nodes in read_nodes(access, facts.pod.spec.node_name, watch=watch):
            if begun:
                await asyncio.sleep(WATCH_PAUSE_SECONDS)
                facts = await look_up_pod(kube, *facts.pod.key)
            begun = True
            yield explain_pod(facts, nodes)
    except CommandError as error:
        if watch:
            raise
        yield replace(explain_pod(facts, []), caveats=[f"what it holds is unknown: {error}"])
