"""The two ways in for a plugin: the Register call, and a socket in the watched folder."""

import asyncio
import os
from pathlib import Path

import grpc
import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import Supervisor, cancel_all
from bayplan.common.errors import describe
from bayplan.common.files import FileIdentity, identify
from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import serve_unix
from bayplan.orm.plugins.registry import HANDLER_TYPE, PluginError, PluginRegistry
from bayplan.wire import pluginregistration_v1_pb2 as watched
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api
from bayplan.wire.pluginregistration_v1_pb2_grpc import RegistrationStub

SELINUX_LABEL = "system_u:object_r:container_file_t:s0"
MAX_FOLDER_DEPTH = 4
INFO_SECONDS = 1.0
NOTIFY_SECONDS = 5.0
log = structlog.get_logger()


class _Registration:
    def __init__(self, registry: PluginRegistry, socket: Path) -> None:
        self._registry = registry
        self._socket = socket

    async def Register(self, request: api.RegisterRequest, context: Context) -> api.Empty:
        name = request.endpoint
        try:
            if "/" in name or "\0" in name or name in ("", ".", "..", self._socket.name):
                raise PluginError(
                    f"the endpoint {name!r} is not the name of a socket in {self._socket.parent}"
                )
            await self._registry.register(
                request.resource_name,
                self._socket.with_name(name),
                [request.version],
                request.options if request.HasField("options") else None,
            )
        except PluginError as error:
            log.warning("a plugin was refused", error=str(error))
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return api.Empty()


async def serve_register(registry: PluginRegistry, socket: Path, sysroot: Path) -> None:
    """Plugins notice that their sockets are gone, or that this one is new, and register again."""
    services = {api.DESCRIPTOR.services_by_name["Registration"]: _Registration(registry, socket)}
    with SocketWatcher(stat_interval=30) as sockets:
        while True:
            _make_folder(socket.parent, sysroot)
            remove_sockets(socket.parent)
            async with serve_unix(socket, services) as ours:
                await sockets.changed(socket, ours)


def remove_sockets(folder: Path) -> None:
    for path in folder.glob("*"):
        if path.is_socket():
            path.unlink(missing_ok=True)


async def watch_folder(registry: PluginRegistry, folder: Path, sysroot: Path) -> None:
    _make_folder(folder, sysroot)
    attended: dict[tuple[Path, FileIdentity], asyncio.Task[None]] = {}
    with FolderWatch([folder], backstop=10) as watch:
        async with Supervisor() as tasks:
            async for _ in watch.changes():
                folders, sockets = _survey(folder)
                watch.follow(folders)
                await cancel_all([attended.pop(gone) for gone in attended.keys() - sockets])
                for new in sockets - attended.keys():
                    attended[new] = tasks.start("plugin-socket", _attend, registry, new[0])


def _survey(root: Path) -> tuple[list[Path], set[tuple[Path, FileIdentity]]]:
    folders, sockets = [root], set()
    for folder in folders:
        for path in folder.glob("[!.]*"):
            if path.is_socket() and (identity := identify(path)):
                sockets.add((path, identity))
            elif path.is_dir() and len(path.relative_to(root).parts) <= MAX_FOLDER_DEPTH:
                folders.append(path)
    return folders, sockets


async def _attend(registry: PluginRegistry, socket: Path) -> None:
    """Keep the plugin behind a socket registered, until cancelled because the socket is gone."""
    patiently = retrying(
        f"register {socket}", when=lambda e: isinstance(e, PluginError | grpc.aio.AioRpcError)
    )
    await patiently(_introduce, registry, socket)


async def _introduce(registry: PluginRegistry, socket: Path) -> None:
    async with unix_channel(socket) as channel:
        stub = RegistrationStub(channel)

        async def notify(error: str = "") -> None:
            status = watched.RegistrationStatus(plugin_registered=not error, error=error)
            await stub.NotifyRegistrationStatus(status, timeout=NOTIFY_SECONDS)

        info = await stub.GetInfo(watched.InfoRequest(), timeout=INFO_SECONDS)
        if info.type != HANDLER_TYPE:
            return  # The folder may be kubelet's own, with CSI and DRA drivers in it.
        endpoint = socket.parent / (info.endpoint or socket.name)
        try:
            plugin = await registry.register(info.name, endpoint, info.supported_versions)
        except PluginError as error:
            await notify(str(error))
            raise
        try:
            await notify()
            # It may be dropped for its silence, or outlive one that replaced it.
            await registry.plugins.until(lambda plugins: plugin.name not in plugins)
        finally:
            registry.deregister(plugin.name, only=plugin)
        raise PluginError(f"the {plugin.name} plugin is no longer registered")


def _make_folder(folder: Path, sysroot: Path) -> None:
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    if (sysroot / "sys/fs/selinux/enforce").exists():
        try:
            os.setxattr(folder, "security.selinux", SELINUX_LABEL.encode())
        except OSError as error:
            log.warning(
                "confined plugins may be unable to use the folder: it has no SELinux label",
                folder=str(folder),
                error=describe(error),
            )
