"""The inventory in force on this node, as the file and the node's labels change."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from prometheus_client import Counter, Gauge

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError
from bayplan.common.documents import Value
from bayplan.common.errors import ConfigError
from bayplan.common.files import identify
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.list_watch import watch_node
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.inventory.document import Inventory, one_document, parse_inventory
from bayplan.hardware.scan import scan_inventory

log = structlog.get_logger()
VALID = Gauge("bayplan_inventory_valid", "1 while the inventory file is the one in force.")
ERRORS = Counter("bayplan_inventory_errors", "Edits of the inventory that were refused.")

BACKSTOP_SECONDS = 60.0
LABEL_WAIT_SECONDS = 2.0
SCAN_SECONDS = 10.0
SETTLE_SECONDS = 0.05
"""A file that is rewritten in place may be read half-written; it must stay the same this long."""


@dataclass(frozen=True)
class InForce:
    inventory: Inventory
    """Already narrowed to this node."""
    error: str = ""
    """Why the file says something else; empty when it does not."""


@asynccontextmanager
async def live_inventory(
    settings: ServiceSettings,
    client: KubeClient | None,
    *,
    resources: bool = True,
    parse: Callable[[Value | None], Inventory] | None = None,
) -> AsyncIterator[Latest[InForce]]:
    """Entering raises ConfigError for a bad file; a later bad edit keeps the last good inventory.

    It starts without the API server, from the labels seen last. Without `resources` only the
    placement is read, and no device is looked at. `parse` replaces the parsing of `--config`.
    """

    def read() -> Inventory:
        document = one_document(settings.config) if settings.config else None
        if parse:
            return parse(document)
        return parse_inventory(document, resources=resources) if document else Inventory()

    async with Supervisor() as tasks:
        follower = _Follower(settings, _Labels(settings, client, tasks), read)
        live = Latest(InForce(await follower.current()))
        VALID.set(1)
        if settings.config:
            path = settings.config
            tasks.start("inventory-reload", lambda: follower.follow(path, live))
        yield live


class _Labels:
    """The node is watched only once an inventory has a selector."""

    def __init__(
        self, settings: ServiceSettings, client: KubeClient | None, tasks: Supervisor
    ) -> None:
        self.known: Latest[dict[str, str] | None] = Latest(None)
        self._node_name = settings.node_name
        self._client = client
        self._tasks = tasks
        self._started = False
        self._file = Checkpoint(
            settings.state_dir / "node-labels.json", dict[str, str], kind="node-labels"
        )

    async def get(self) -> Mapping[str, str]:
        if (client := self._client) and not self._started:
            self._started = True
            with suppress(DamagedCheckpointError, OSError):
                self.known.set(await asyncio.to_thread(self._file.load))
            self._tasks.start("node-labels", lambda: self._follow(client))
            if self.known.value is None:
                await self.known.changed(self.known.version, within=LABEL_WAIT_SECONDS)
        if self.known.value is None:
            log.warning("the node's labels are not known; whatever has a nodeSelector waits")
        return self.known.value or {}

    async def _follow(self, client: KubeClient) -> None:
        nodes = watch_node(client, self._node_name)
        async with Supervisor() as tasks:
            tasks.start("node-watch", nodes.run)
            async for _ in nodes.objects.watch():
                node = nodes.get(self._node_name)
                if node and node.metadata.labels != self.known.value:
                    self.known.set(node.metadata.labels)
                    await asyncio.to_thread(self._save, node.metadata.labels)

    def _save(self, labels: dict[str, str]) -> None:
        try:
            self._file.path.parent.mkdir(parents=True, exist_ok=True)
            self._file.save(labels)
        except OSError as error:
            log.warning("the node's labels were not saved", error=str(error))


class _Follower:
    def __init__(
        self, settings: ServiceSettings, labels: _Labels, load: Callable[[], Inventory]
    ) -> None:
        self._sysroot = settings.sysroot
        self._labels = labels
        self._load = load
        self._last_good = Inventory()
        self._checked = Inventory()

    async def current(self) -> Inventory:
        whole = await asyncio.to_thread(self._load)
        narrowed = await self._for_node(whole)
        self._last_good = whole
        return narrowed

    async def follow(self, path: Path, live: Latest[InForce]) -> None:
        with FolderWatch(backstop=BACKSTOP_SECONDS, writes=True) as folders:

            async def wake_on_labels() -> None:
                async for _ in self._labels.known.watch():
                    folders.wake()

            async with Supervisor() as tasks:
                tasks.start("inventory-labels", wake_on_labels)
                seen = None
                async for _ in folders.changes():
                    # A ConfigMap swaps a symlink beside the file; other links lead elsewhere.
                    folders.follow({path.parent, path.resolve().parent})
                    now = identify(path), self._labels.known.version
                    if now == seen and not live.value.error:
                        continue
                    await asyncio.sleep(SETTLE_SECONDS)
                    found = await self._reloaded(live.value)
                    if identify(path) == now[0]:
                        seen = now
                        _publish(live, found)
                    else:
                        folders.wake()

    async def _reloaded(self, before: InForce) -> InForce:
        try:
            return InForce(await self.current())
        except ConfigError as error:
            kept = before.inventory
            with suppress(ConfigError):
                kept = await self._for_node(self._last_good)
            return InForce(kept, str(error))

    async def _for_node(self, whole: Inventory) -> Inventory:
        inventory = whole.for_node(await self._labels.get() if whole.label_keys else {})
        if inventory.resources != self._checked.resources:
            # A source that hangs is the catalog's to report; it must not hold up the others.
            with suppress(TimeoutError):
                async with asyncio.timeout(SCAN_SECONDS):
                    await asyncio.to_thread(scan_inventory, inventory, self._sysroot)
            self._checked = inventory
        return inventory


def _publish(live: Latest[InForce], found: InForce) -> None:
    if found.error and found.error != live.value.error:
        ERRORS.inc()
        log.error("the inventory was refused; the last good one stays in force", error=found.error)
    elif not found.error and found != live.value:
        log.info("the inventory was reloaded", resources=len(found.inventory.resources))
    VALID.set(not found.error)
    live.set(found)
