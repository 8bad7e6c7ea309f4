"""Which plugins are registered, and calls to them."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.errors import describe
from bayplan.common.rpc.channel import unix_channel
from bayplan.common.tracing import outgoing_metadata
from bayplan.orm.metrics import PLUGIN_ERRORS
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api
from bayplan.wire.resourceplugin_v1alpha1_pb2_grpc import ResourcePluginStub

HANDLER_TYPE = "ResourcePlugin"
VERSION = "v1alpha1"
CALL_SECONDS = 10.0
MAX_PLUGINS = 64
MAX_REPLY_BYTES = 16 << 20
_NAME = re.compile(
    r"(?:[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
log = structlog.get_logger()


class PluginError(Exception):
    """A plugin was refused, or itself refused a call."""


class PluginUnavailableError(PluginError):
    """A plugin did not answer in time."""


def validate_plugin(name: str, versions: Sequence[str]) -> None:
    """Raises PluginError."""
    if VERSION not in versions:
        raise PluginError(f"{name[:320]} speaks {list(versions)}, and only {VERSION} is served")
    if not _NAME.fullmatch(name):
        raise PluginError(f"{name[:320]!r} is not a resource name, like cpu or example.com/cache")


class PluginClient:
    """The connection to one registered resource plugin."""

    def __init__(self, name: str, socket: Path) -> None:
        self.name = name
        self.socket = socket
        self.options = api.ResourcePluginOptions()
        self.responsive = True
        """False once it has kept a container waiting in vain; then no other waits for it."""
        self.channel = unix_channel(socket, max_message_bytes=MAX_REPLY_BYTES)
        self.stub = ResourcePluginStub(self.channel)

    async def call(self, method: str, request: object, *, deadline: float | None = None) -> Any:
        """None if the plugin lacks the method. `deadline` is loop time. Raises PluginError."""
        seconds = CALL_SECONDS if deadline is None else deadline - asyncio.get_running_loop().time()
        if seconds <= 0:
            raise PluginUnavailableError(f"no time was left to ask the {self.name} plugin")
        try:
            return await getattr(self.stub, method)(
                request, timeout=seconds, metadata=outgoing_metadata()
            )
        except (grpc.aio.AioRpcError, grpc.aio.UsageError, asyncio.CancelledError) as error:
            # Closing a replaced plugin's channel cancels its calls, and not their callers.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            code = error.code() if isinstance(error, grpc.aio.AioRpcError) else _NO_ANSWER[0]
            if code == grpc.StatusCode.UNIMPLEMENTED:
                return None
            PLUGIN_ERRORS.labels(self.name, method).inc()
            if code not in _NO_ANSWER:
                raise PluginError(f"the {self.name} plugin says: {describe(error)[:500]}") from None
            self.responsive = False
            raise PluginUnavailableError(
                f"the {self.name} plugin did not answer {method}: {describe(error)[:200]}"
            ) from None


class PluginRegistry:
    """Holds the resource plugins by name. A name's newest registration replaces the one before."""

    def __init__(self) -> None:
        self.plugins: Latest[Mapping[str, PluginClient]] = Latest({})

    async def register(
        self,
        name: str,
        socket: Path,
        versions: Sequence[str],
        options: api.ResourcePluginOptions | None = None,
    ) -> PluginClient:
        """Connects before it returns. Without `options`, asks the plugin. Raises PluginError."""
        validate_plugin(name, versions)
        if len(self.plugins.value.keys() | {name}) > MAX_PLUGINS:
            raise PluginError(f"{MAX_PLUGINS} plugins are registered, which is the limit")
        plugin = PluginClient(name, socket)
        try:
            plugin.options = await _connect(plugin, options)
        except BaseException:
            await plugin.channel.close()
            raise
        self.plugins.set({**self.plugins.value, name: plugin})
        log.info("a plugin registered", resource=name, socket=str(socket))
        return plugin

    def deregister(self, name: str, *, only: PluginClient | None = None) -> None:
        """With `only`, a newer registration of the name is left alone."""
        plugins = dict(self.plugins.value)
        if (found := plugins.pop(name, None)) and only in (None, found):
            self.plugins.set(plugins)
            log.info("a plugin left", resource=name)


async def _connect(
    plugin: PluginClient, options: api.ResourcePluginOptions | None
) -> api.ResourcePluginOptions:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            await plugin.channel.channel_ready()
    except TimeoutError:
        raise PluginError(f"nothing answers at {plugin.socket}") from None
    options = options or await plugin.call("GetResourcePluginOptions", api.Empty())
    return options or api.ResourcePluginOptions()
