"""Runs any number of plugins."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import Supervisor, cancel_all
from bayplan.common.errors import ConfigError
from bayplan.common.rpc.server import MAX_SOCKET_PATH
from bayplan.device_plugin.plugin import DEFAULT_SOCKET_DIR, SOCKET_NAME_LENGTH, Plugin
from bayplan.device_plugin.server import OnAllocate


class PluginManager:
    """Runs a plugin for each resource: inside its `async with` block, or while `run` runs.

    `kubelet_socket` defaults to kubelet.sock in `socket_dir`. Changes are seen at once;
    `check_interval` is how often to look anyway, in seconds.
    """

    def __init__(
        self,
        *,
        socket_dir: Path = DEFAULT_SOCKET_DIR,
        kubelet_socket: Path | None = None,
        check_interval: float = 5.0,
    ) -> None:
        if len(bytes(socket_dir)) + 1 + SOCKET_NAME_LENGTH > MAX_SOCKET_PATH:
            raise ConfigError(f"{socket_dir} is too long a path to hold sockets; use a shorter one")
        self.unregistered = Latest(frozenset[str]())
        """The resources that kubelet does not watch now."""
        self._socket_dir = socket_dir
        self._kubelet_socket = kubelet_socket
        self._watcher = SocketWatcher(stat_interval=check_interval)
        self.plugins: dict[str, Plugin] = {}
        self._running: dict[str, list[asyncio.Task[None]]] = {}
        self._tasks: Supervisor | None = None
        self._open = AsyncExitStack()

    def add_plugin(
        self, resource_name: str, count: int | None = None, *, on_allocate: OnAllocate | None = None
    ) -> Self:
        """Also while running. Without a count, it waits for `track_devices` or an update."""
        if resource_name in self.plugins:
            raise ValueError(f"there is already a plugin for {resource_name}")
        plugin = self.plugins[resource_name] = Plugin(
            resource_name,
            self._watcher,
            count=count,
            socket_dir=self._socket_dir,
            kubelet_socket=self._kubelet_socket,
            on_allocate=on_allocate,
        )
        self._recount()
        self._start(plugin)
        return self

    async def remove_plugin(self, resource_name: str) -> None:
        del self.plugins[resource_name]
        await cancel_all(self._running.pop(resource_name, ()))
        self._recount()

    def track_devices(self, resource_name: str, count: int) -> None:
        """Raises KeyError for a resource that has no plugin."""
        self.plugins[resource_name].update_device_count(count)

    async def wait_ready(self) -> None:
        """Until kubelet watches every plugin."""
        await self.unregistered.until(lambda names: not names)

    async def run(self) -> None:
        """Until cancelled."""
        async with self:
            await asyncio.Event().wait()

    async def __aenter__(self) -> Self:
        self._open.enter_context(self._watcher)
        self._tasks = await self._open.enter_async_context(Supervisor())
        for plugin in self.plugins.values():
            self._start(plugin)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tasks = None
        await self._open.aclose()
        self._recount()

    def _start(self, plugin: Plugin) -> None:
        async def follow() -> None:
            async for _ in plugin.registered.watch():
                self._recount()

        if self._tasks:
            self._running[plugin.resource_name] = [
                self._tasks.start("plugin", plugin.run),
                self._tasks.start("plugin-readiness", follow),
            ]

    def _recount(self) -> None:
        waiting = [name for name, plugin in self.plugins.items() if not plugin.registered.value]
        self.unregistered.set(frozenset(waiting))
