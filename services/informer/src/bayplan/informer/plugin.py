"""What a plugin is, and what it is given."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from bayplan.common.aio.latest import Latest
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Node, Pod
from bayplan.common.kubelet.stub import KubeletStub
from bayplan.common.reports.view import ReportView
from bayplan.informer.cluster import Cluster
from bayplan.informer.objects import PodMeta

POLLED = "polled"
"""Signalled after every successful poll of kubelet's pods, whether or not they changed."""


@dataclass
class PluginState:
    """What is known of one node. Giving a field another value signals that field's name."""

    _signal: Callable[[str], None]
    node: Node | None = None
    pods: tuple[PodMeta, ...] = ()
    node_slo: Json | None = None
    """The spec, merged over its defaults."""
    topology: Json | None = None
    gpus: Json | None = None
    """The Device object."""
    reports: Mapping[str, ReportView] = field(default_factory=dict)
    """By service. Empty without Redis."""
    kubelet: KubeletStub | None = None
    kubelet_config: Json | None = None
    static_pods: tuple[Pod, ...] = ()
    """Those that kubelet has from elsewhere than the API server."""
    kubelet_uids: frozenset[str] = frozenset()
    """Of every pod in kubelet's last list."""
    kubelet_error: str = ""

    def __setattr__(self, name: str, value: object) -> None:
        previous = self.__dict__.setdefault(name, value)
        if previous is not value and previous != value:
            self.__dict__[name] = value
            self._signal(name)


@dataclass
class Tenure:
    """One replica's spell as a node's owner."""

    epoch: int = 0
    """Greater than that of any earlier owner."""
    held: Callable[[], bool] = lambda: True
    """Ask just before each write."""
    begun: Latest[bool] = field(default_factory=lambda: Latest(True))
    """False while the node is read only so as to be ready to take it over."""

    @classmethod
    def on_standby(cls) -> "Tenure":
        return cls(held=lambda: False, begun=Latest(False))

    def begin(self, granted: "Tenure") -> None:
        self.epoch, self.held = granted.epoch, granted.held
        self.begun.set(True)


@dataclass(frozen=True, kw_only=True)
class PluginContext:
    """Gives a plugin its node, the cluster, and the state that it fills in."""

    cluster: Cluster
    node_name: str
    state: PluginState
    tenure: Tenure
    synced: Callable[[], None]
    """Call it once the plugin's part of the state is complete."""
    all_synced: Callable[..., Awaitable[None]]
    """Waits for the plugins named. With no names, for all: call `synced` first."""

    def changes(self, *topics: str, every: float | None = None) -> AsyncIterator[None]:
        """Yields at once, after each change, and after about `every` seconds without one.

        A topic is a field of the state, or the plural of a resource that the cluster watches.
        """
        return self.cluster.signals.changes(topics, self.node_name, every=every)

    async def rest(self, seconds: float) -> None:
        """The pause between two polls: about that long, and longer if the process is overloaded."""
        await self.cluster.signals.pace.rest(seconds)


Plugin = Callable[[PluginContext], Awaitable[None]]
"""Runs until cancelled, and is started again if it raises. One that returns counts as synced."""
