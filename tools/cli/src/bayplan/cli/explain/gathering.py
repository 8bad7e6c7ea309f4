"""Gathers what an explanation needs, from whatever can be reached."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from bayplan.cli.access import Access
from bayplan.cli.cluster.live import read_cluster
from bayplan.cli.explain.lookup import PodFacts, facts_about, find_pod, pod_in_reports
from bayplan.cli.explain.owners import Reference, find_workload
from bayplan.cli.explain.story import Explanation, explain_pod, waits_for_room
from bayplan.cli.nodes.reading import read_nodes
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.sockets import has_sockets
from bayplan.cli.output import warn
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient

WATCH_PAUSE_SECONDS = 0.5
"""A busy cluster changes all the time, and each look at the pod costs the API server calls."""


async def explanations(
    access: Access, target: Reference, *, namespace: str | None, everywhere: bool, watch: bool
) -> AsyncIterator[Explanation]:
    """With neither `namespace` nor `everywhere`: the context's namespace, or on a node, any."""
    if credentials := access.credentials():
        scope = None if everywhere else namespace or credentials.namespace or "default"
        async with KubeClient(credentials) as kube:
            try:
                facts = await look_up(kube, scope, target)
            except ApiError as error:
                if error.status or access.names_a_cluster or not has_sockets(access):
                    raise
                warn(f"{error}; showing what this node knows")
            else:
                async for explanation in _with_cluster(access, kube, target, facts, watch):
                    yield explanation
                return
    if not target.is_a("Pod"):
        raise CommandError(f"it takes a cluster to find a {target.kind}'s pods; name the pod")
    wanted = None if everywhere else namespace
    async for nodes in read_nodes(replace(access, local=True), watch=watch):
        yield explain_pod(pod_in_reports(nodes, wanted, target.name), nodes)


async def look_up(kube: KubeClient, namespace: str | None, target: Reference) -> PodFacts:
    if target.is_a("Pod"):
        return await facts_about(kube, await find_pod(kube, namespace, target.name))
    workload = await find_workload(kube, namespace, target)
    return replace(await facts_about(kube, workload.pods[0]), workload=workload)


async def explain_among(
    kube: KubeClient, facts: PodFacts, nodes: Sequence[NodeReports]
) -> Explanation:
    """A pod that waits for room is also tried on each node."""
    if facts.unreadable or not (facts.overdue or waits_for_room(facts.pod, nodes)):
        return explain_pod(facts, nodes)
    try:
        return explain_pod(facts, nodes, await read_cluster(kube, nodes, "/".join(facts.pod.key)))
    except ApiError as error:
        return _with_caveat(explain_pod(facts, nodes), f"it was tried on no node: {error}")


def _with_caveat(story: Explanation, caveat: str) -> Explanation:
    return replace(story, caveats=[caveat, *story.caveats])


async def _with_cluster(
    access: Access, kube: KubeClient, target: Reference, facts: PodFacts, watch: bool
) -> AsyncIterator[Explanation]:
    if not watch:
        try:
            yield await explain_among(kube, facts, await _nodes_that_matter(access, facts))
        except CommandError as error:
            story = await explain_among(kube, facts, [])
            yield _with_caveat(story, f"what it holds is unknown: {error}")
        return
    # A workload's next pod may land anywhere.
    only = "" if facts.workload or facts.pod.status.phase == "Pending" else facts.pod.spec.node_name
    async for nodes in read_nodes(access, only, watch=True):
        try:
            facts = await look_up(kube, facts.pod.metadata.namespace, target)
        except CommandError:
            if not facts.workload:
                raise
            continue  # It is between two pods.
        yield await explain_among(kube, facts, nodes)
        await asyncio.sleep(WATCH_PAUSE_SECONDS)


async def _nodes_that_matter(access: Access, facts: PodFacts) -> Sequence[NodeReports]:
    """Its own node; all of them for a pod that has none, or that its own has refused."""

    async def read(name: str) -> list[NodeReports]:
        async with aclosing(read_nodes(access, name)) as looks:
            return await anext(looks)

    nodes = await read(own := facts.pod.spec.node_name)
    return await read("") if own and waits_for_room(facts.pod, nodes) else nodes
