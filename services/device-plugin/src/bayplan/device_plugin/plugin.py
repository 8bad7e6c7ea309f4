"""One resource: keeps a server registered with kubelet, whatever happens to either side."""

import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

import grpc
import structlog
import xxhash

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import backoff, is_worth_logging
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import first_of, wait_at_most
from bayplan.common.errors import describe
from bayplan.common.files import FileIdentity, identify, is_served
from bayplan.common.rpc.channel import unix_channel
from bayplan.device_plugin import metrics
from bayplan.device_plugin.listing import DeviceList
from bayplan.device_plugin.server import BeforeStart, OnAllocate, RoomForCpus, Server
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.resource import parse_resource_name
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import RegistrationStub

log = structlog.get_logger()
DEFAULT_SOCKET_DIR = Path("/var/lib/kubelet/device-plugins")
REGISTER_SECONDS = 15.0
"""Kubelet gives its own call back ten seconds."""
STEADY_SECONDS = 5.0
SOCKET_NAME_LENGTH = 36


class Plugin:
    """Offers one resource to kubelet.

    Until it is given its devices, even none, it does not register: a false zero fails pods at boot.
    """

    def __init__(
        self,
        resource_name: str,
        socket_watcher: SocketWatcher,
        *,
        count: int | None = None,
        socket_dir: Path = DEFAULT_SOCKET_DIR,
        kubelet_socket: Path | None = None,
        on_allocate: OnAllocate | None = None,
    ) -> None:
        self.resource_name = parse_resource_name(resource_name)
        self.socket_watcher = socket_watcher
        self.registered = Latest(False)
        """True while kubelet watches the list."""
        self.cpu_room: RoomForCpus | None = None
        """Set it before the plugin runs, to prefer the NUMA nodes where CPUs are free."""
        self._before_start = Latest[BeforeStart | None](None)
        self._socket_dir = socket_dir
        self._kubelet_socket = kubelet_socket or socket_dir / "kubelet.sock"
        self._on_allocate = on_allocate
        self._list = Latest(None if count is None else DeviceList.counted(count))
        self._server: Server | None = None
        self._log = log.bind(resource=resource_name)
        digest = xxhash.xxh3_64_hexdigest(resource_name.encode())[:8]
        self._prefix = f"bp-{resource_name.partition('/')[2][:12]}-{digest}-"

    @property
    def socket(self) -> Path | None:
        """Where it serves now. Each registration has a new name, which kubelet cannot confuse."""
        return self._server.address if self._server else None

    @property
    def devices(self) -> DeviceList | None:
        return self._list.value

    def update_device_count(self, count: int) -> None:
        self.update(DeviceList.counted(count))

    def update_devices(self, devices: Iterable[Device], *, replicas: int = 1) -> None:
        self.update(DeviceList.of(devices, replicas=replicas))

    def update(self, devices: DeviceList) -> None:
        """Kubelet hears of it at once. Call it on the event loop."""
        self._list.set(devices)
        if self._server:
            self._server.update(devices)

    def check_starts(self, before_start: BeforeStart | None) -> None:
        """From now on a container with these devices starts only if `before_start` allows it.

        Kubelet reads that option only at a registration, so a running plugin registers again.
        """
        if (before_start is None) != (self._before_start.value is None):
            self._server = None  # Later lists must reach kubelet only with the new option.
            self._before_start.set(before_start)

    def clean_old_state(self) -> None:
        """Remove this resource's sockets that nothing listens on, and nothing else."""
        for path in self._socket_dir.glob(f"{self._prefix}*.sock"):
            ours = re.fullmatch("[0-9a-f]{6}", path.stem.removeprefix(self._prefix))
            if ours and path.is_socket() and not is_served(path):
                path.unlink(missing_ok=True)

    async def run(self) -> None:
        """Until cancelled. Kubelet need not be there yet."""
        await self._list.until(lambda devices: devices is not None)
        self.clean_old_state()
        failures = 0
        while True:
            if not identify(self._kubelet_socket):
                self._log.info("waiting for kubelet", socket=self._kubelet_socket)
            kubelet = await self.socket_watcher.present(self._kubelet_socket)
            began = time.monotonic()
            try:
                ending = await self._attend(kubelet)
            except (grpc.RpcError, OSError) as error:
                ending = describe(error)
            failures = 1 if time.monotonic() - began > STEADY_SECONDS else failures + 1
            if is_worth_logging(failures):
                self._log.warning("registering again", because=ending)
            restart = self.socket_watcher.changed(self._kubelet_socket, kubelet)
            if await wait_at_most(backoff(failures, first=0.01), restart):
                failures = 0  # A new kubelet starts afresh, and at once.

    async def _attend(self, kubelet: FileIdentity) -> str:
        """Serve and register, then say why that no longer holds."""
        address = self._socket_dir / f"{self._prefix}{secrets.token_hex(3)}.sock"
        options = self._before_start.version
        server = Server(
            address,
            self._list.value or DeviceList({}),
            on_allocate=self._on_allocate,
            before_start=self._before_start.value,
            cpu_room=self.cpu_room,
        )
        self._server = server
        try:
            async with server.serving() as ours:
                return await first_of(
                    self._replaced(address, ours, "its socket was removed or replaced"),
                    self._replaced(self._kubelet_socket, kubelet, "kubelet restarted"),
                    self._options_changed(options),
                    self._stay_registered(server),
                )
        finally:
            self._server = None

    async def _replaced(self, path: Path, known: FileIdentity, meaning: str) -> str:
        await self.socket_watcher.changed(path, known)
        return meaning

    async def _options_changed(self, since: int) -> str:
        await self._before_start.changed(since)
        return "whether kubelet must ask before a container starts has changed"

    async def _stay_registered(self, server: Server) -> str:
        untouched = server.streams.version
        request = wire.RegisterRequest(
            version="v1beta1",
            endpoint=server.address.name,
            resource_name=self.resource_name,
            options=server.options,
        )
        async with unix_channel(self._kubelet_socket) as channel:
            await RegistrationStub(channel).Register(request, timeout=REGISTER_SECONDS)
        if not await server.streams.changed(untouched, within=REGISTER_SECONDS):
            return "kubelet did not ask for the list"
        metrics.REGISTRATIONS.labels(self.resource_name).inc()
        self._log.info("registered", socket=server.address.name)
        self._set_registered(True)
        try:
            await server.streams.until(lambda streams: not streams)
        finally:
            self._set_registered(False)
        return "kubelet closed the stream"

    def _set_registered(self, registered: bool) -> None:
        metrics.REGISTERED.labels(self.resource_name).set(registered)
        self.registered.set(registered)
