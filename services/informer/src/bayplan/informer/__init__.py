"""Keeps nodes' pods, policy, usage and topology current: as a service, or inside your program.

Terms:

- A *cluster* holds what all nodes share: the API client, the cluster-wide watches and Redis.
- A *plugin* is a coroutine that keeps one part of one node's *state* current.
- A *signal* wakes the plugins and callbacks that wait for one field of one node's state.
- A *replica* is one process of the service. It *keeps* a share of the nodes, each for a *tenure*.

`StatesInformer` runs the plugins of one node. The service (`server`) shares the nodes out among the
replicas that hold a Lease, runs a `StatesInformer` for each node that it keeps, and writes each
state to Redis, so that any replica can answer for any node. `client` calls that service.
"""

from bayplan.common.kubelet.stub import KubeletError, KubeletStub
from bayplan.informer.callbacks import Callback, CallbackTarget, RegisterType
from bayplan.informer.cluster import Cluster, open_cluster
from bayplan.informer.config import Config, FeatureGates
from bayplan.informer.objects import PodMeta
from bayplan.informer.plugin import Plugin, PluginContext, PluginState
from bayplan.informer.plugins import DEFAULT_PLUGINS
from bayplan.informer.states_informer import StatesInformer

__all__ = [
    "DEFAULT_PLUGINS",
    "Callback",
    "CallbackTarget",
    "Cluster",
    "Config",
    "FeatureGates",
    "KubeletError",
    "KubeletStub",
    "Plugin",
    "PluginContext",
    "PluginState",
    "PodMeta",
    "RegisterType",
    "StatesInformer",
    "open_cluster",
]
