"""The labels and cordons of the Node that a service runs on."""

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES
from bayplan.common.reports.attention import NODE_NOT_READY
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.inventory.cordons import Cordon, cordons_in
from bayplan.hardware.inventory.saved import SavedCopy

log = structlog.get_logger()
ANSWER_SECONDS = 1.0
"""How long a start waits for the API server, before it goes on with what was seen last."""


class OwnNode:
    """Follows the Node, and starts from saved copies while the API server is away."""

    def __init__(
        self, settings: ServiceSettings, client: KubeClient | None, tasks: Supervisor
    ) -> None:
        self.labels: Latest[dict[str, str] | None] = Latest(None)
        self.cordons: Latest[tuple[Cordon, ...]] = Latest(())
        self.runtime = Latest("")
        """The container runtime's name, such as cri-o; empty until the API server has said."""
        self._name = settings.node_name
        self._client = client
        self._tasks = tasks
        self._started = False
        self._answered = Latest(False)
        self._saved_labels = SavedCopy(
            settings.state_dir / "node-labels.json", dict[str, str], kind="node-labels"
        )
        self._saved_cordons = SavedCopy(
            settings.state_dir / "cordons.json", tuple[Cordon, ...], kind="cordons"
        )

    async def follow(self) -> None:
        """Starts watching the Node, unless that has been done or there is no cluster."""
        if not (client := self._client) or self._started:
            return
        self._started = True
        self.labels.set(await self._saved_labels.load())
        self.cordons.set(await self._saved_cordons.load() or ())
        self._tasks.start("own-node", self._watch, client)
        await self._answered.changed(0, within=ANSWER_SECONDS)

    async def labels_to_select_by(self) -> dict[str, str]:
        await self.follow()
        if self.labels.value is None and self._client:
            await self._answered.changed(0, within=ANSWER_SECONDS)
        if self.labels.value is None:
            log.warning("the node's labels are not known; whatever has a nodeSelector waits")
        return self.labels.value or {}

    async def _watch(self, client: KubeClient) -> None:
        nodes = ListWatch(client, NODES, Node, fields=f"metadata.name={self._name}")
        async with Supervisor() as tasks:
            tasks.start("node-watch", nodes.run)
            async for _ in nodes.objects.watch():
                if node := nodes.get(self._name):
                    NODE_NOT_READY.set(not node.is_ready)
                    version = node.status.node_info.get("containerRuntimeVersion", "")
                    self.runtime.set(version.partition(":")[0])
                    self.labels.set(node.metadata.labels)
                    self.cordons.set(tuple(sorted(cordons_in(node.metadata.annotations).values())))
                self._answered.set(nodes.synced.value)
                if node:
                    await self._saved_labels.save(node.metadata.labels)
                    await self._saved_cordons.save(self.cordons.value)
