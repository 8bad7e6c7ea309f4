"""The plugins that only follow a watch which all nodes share."""

from bayplan.common.kube.resources import NODES
from bayplan.informer.node_slo import merge_over_defaults
from bayplan.informer.objects import NODE_SLOS, Policy, SafeNode
from bayplan.informer.plugin import PluginContext


async def node_informer(context: PluginContext) -> None:
    nodes = context.cluster.watch(NODES, SafeNode)
    async for _ in context.changes(NODES.plural):
        context.state.node = nodes.get(context.node_name)
        if context.state.node:
            context.synced()


async def node_slo_informer(context: PluginContext) -> None:
    policies = context.cluster.watch(NODE_SLOS, Policy)
    await policies.synced.until(bool)
    async for _ in context.changes(NODE_SLOS.plural):
        policy = policies.get(context.node_name)
        context.state.node_slo = merge_over_defaults(policy.spec) if policy else None
        context.synced()


async def pvc_informer(context: PluginContext) -> None:
    if claims := context.cluster.volume_claims():
        await claims.synced.until(bool)
