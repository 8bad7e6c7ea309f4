"""Keeps nodes' pods, policy, usage and topology current: as a service, or inside your program."""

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
