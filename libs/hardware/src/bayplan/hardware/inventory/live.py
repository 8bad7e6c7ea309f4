"""The inventory in force on this node, as the file and the Node change.

A file with a mistake never takes effect. The last good one stays in force instead, also after a
restart: each service keeps a copy in the state folder.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import structlog
import xxhash
from prometheus_client import Counter, Gauge

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.documents import Value, read_content
from bayplan.common.errors import ConfigError
from bayplan.common.files import identify
from bayplan.common.kube.client import KubeClient
from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.hardware.inventory.delivery import hasten_edits
from bayplan.hardware.inventory.document import Inventory, document_in, parse_inventory
from bayplan.hardware.inventory.own_node import OwnNode
from bayplan.hardware.inventory.saved import SavedCopy

log = structlog.get_logger()
VALID = Gauge("bayplan_inventory_valid", "1 while the inventory file is the one in force.")
ERRORS = Counter("bayplan_inventory_errors", "Edits of the inventory that were refused.")

BACKSTOP_SECONDS = 60.0
SETTLE_SECONDS = 0.05
"""A file that is rewritten in place may be read half-written; it must stay the same this long."""

Parse = Callable[[Value | None], Inventory]
"""Takes the file's document, or None without `--config`. Raises ConfigError."""


@dataclass(frozen=True)
class InForce:
    """The inventory and the cordons that apply to this node now."""

    inventory: Inventory
    """Already narrowed to this node."""
    error: str = ""
    """Why the file was refused; empty when it is the one in force."""
    cordons: tuple[Cordon, ...] = ()
    runtime: str = ""
    """The container runtime's name, where the Node has told it."""
    digest: str = ""
    """`file_digest` of the file as it was last read, whether or not it was refused."""


def file_digest(content: bytes) -> str:
    """Lets a reader of reports tell which services have seen an edit."""
    return xxhash.xxh3_64_hexdigest(content)


@asynccontextmanager
async def live_inventory(
    service: str,
    settings: NodeServiceSettings,
    client: KubeClient | None,
    *,
    resources: bool = True,
    parse: Parse | None = None,
) -> AsyncIterator[Latest[InForce]]:
    """Entering raises ConfigError if the file is bad and this service has never had a good one.

    It starts without the API server, from the labels and cordons seen last. Without `resources`
    only the placement is read. `parse` replaces the parsing of the file.
    """

    def parse_native(document: Value | None) -> Inventory:
        return parse_inventory(document, resources=resources) if document else Inventory()

    async with Supervisor() as tasks:
        node = OwnNode(settings, client, tasks)
        if path := settings.config:
            copy = last_good_path(settings.state_dir, service)
            file = _InventoryFile(path, copy, parse or parse_native)
            await file.open()
            tasks.start("inventory-reload", file.follow)
            loaded = file.loaded
            if client and settings.own_pod:
                tasks.start("inventory-edits", hasten_edits, client, settings.own_pod, path)
        else:
            loaded = Latest(InForce((parse or parse_native)(None)))
        if resources:
            await node.follow()

        async def for_this_node() -> InForce:
            whole = loaded.value
            labels = await node.labels_to_select_by() if whole.inventory.label_keys else {}
            cordons = node.cordons.value if resources else ()
            narrowed, runtime = whole.inventory.for_node(labels), node.runtime.value
            return replace(whole, inventory=narrowed, cordons=cordons, runtime=runtime)

        async def keep_current() -> None:
            async for _ in changes_of(loaded, node.labels, node.cordons, node.runtime):
                in_force.set(await for_this_node())
                VALID.set(not in_force.value.error)

        in_force = Latest(await for_this_node())
        VALID.set(not in_force.value.error)
        tasks.start("inventory-in-force", keep_current)
        yield in_force


def last_good_path(state_dir: Path, service: str) -> Path:
    return state_dir / f"{service}-inventory.json"


class _GoodFile(msgspec.Struct, frozen=True):
    path: str
    content: bytes


class _InventoryFile:
    def __init__(self, path: Path, copy: Path, parse: Parse) -> None:
        self.loaded = Latest(InForce(Inventory()))
        """The last good inventory, not yet narrowed to this node."""
        self._path = path
        self._last_good = SavedCopy(copy, _GoodFile, kind="inventory")
        self._parse = parse
        self._digest = ""

    async def open(self) -> None:
        """Raises the file's ConfigError, unless there is a good copy of it."""
        copy = await self._last_good.load()
        try:
            file, inventory = await asyncio.to_thread(self._read)
        except ConfigError as error:
            if copy and copy.path == ascii(str(self._path)):
                with suppress(ConfigError):
                    self._refuse(error, keep=await asyncio.to_thread(self._parsed, copy))
                    return
            raise
        await self._last_good.save(file)
        self.loaded.set(InForce(inventory, digest=self._digest))

    async def follow(self) -> None:
        with FolderWatch(backstop=BACKSTOP_SECONDS, writes=True) as folders:
            seen = None
            async for _ in folders.changes():
                # A ConfigMap swaps a symlink beside the file; other links lead elsewhere.
                folders.follow({self._path.parent, self._path.resolve().parent})
                now = identify(self._path)
                if now and now == seen and not self.loaded.value.error:
                    continue
                await asyncio.sleep(SETTLE_SECONDS)
                found: tuple[_GoodFile, Inventory] | ConfigError
                try:
                    found = await asyncio.to_thread(self._read)
                except ConfigError as error:
                    found = error
                if identify(self._path) != now:
                    folders.wake()
                    continue
                seen = now
                if isinstance(found, ConfigError):
                    self._refuse(found, keep=self.loaded.value.inventory)
                else:
                    await self._accept(*found)

    def _read(self) -> tuple[_GoodFile, Inventory]:
        file = _GoodFile(ascii(str(self._path)), read_content(self._path))
        self._digest = file_digest(file.content)
        return file, self._parsed(file)

    def _parsed(self, file: _GoodFile) -> Inventory:
        return self._parse(document_in(file.content, self._path))

    async def _accept(self, file: _GoodFile, inventory: Inventory) -> None:
        await self._last_good.save(file)
        if self.loaded.value.error or self.loaded.value.inventory != inventory:
            log.info("the inventory was reloaded", resources=len(inventory.resources))
        self.loaded.set(InForce(inventory, digest=self._digest))

    def _refuse(self, error: ConfigError, *, keep: Inventory) -> None:
        if str(error) != self.loaded.value.error:
            ERRORS.inc()
            log.error(
                "the inventory was refused; the last good one stays in force", error=str(error)
            )
        self.loaded.set(InForce(keep, str(error), digest=self._digest))
