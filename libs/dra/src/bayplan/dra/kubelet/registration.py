"""Serves the driver to kubelet, and keeps it registered whatever happens to its sockets."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.files import is_served
from bayplan.common.kube.client import KubeClient, is_transient
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES
from bayplan.common.readiness import Readiness
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import Services, keep_served
from bayplan.dra.api import minor_and_patch
from bayplan.dra.kubelet.protocols import VERSIONS
from bayplan.dra.kubelet.sockets import Sockets
from bayplan.dra.problems import Problems
from bayplan.wire import pluginregistration_v1_pb2 as wire

log = structlog.get_logger()
BACKSTOP_SECONDS = 5.0
KUBELET_ROUND_SECONDS = 1.5
"""Kubelet acts on changes in its registry once a second."""


@dataclass(kw_only=True)
class Registration:
    """Serves one instance's sockets, and answers kubelet's registration calls."""

    sockets: Sockets
    problems: Problems
    registered: Latest[bool]
    on_accepted: Callable[[], None]
    kube: KubeClient
    node_name: str
    serving: Latest[bool] = field(default_factory=lambda: Latest(False))
    _renewals: Latest[None] = field(default_factory=lambda: Latest(None))

    async def GetInfo(self, request: wire.InfoRequest, context: Context) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin",
            name=self.sockets.driver,
            endpoint=str(self.sockets.endpoint),
            supported_versions=VERSIONS,
        )

    async def NotifyRegistrationStatus(
        self, request: wire.RegistrationStatus, context: Context
    ) -> wire.RegistrationStatusResponse:
        self.registered.set(request.plugin_registered)
        if request.plugin_registered:
            log.info("registered with kubelet")
            self.on_accepted()
            self.problems.set("kubelet")
        else:
            self.problems.set(
                "kubelet",
                f"kubelet refused the driver: {request.error}; before Kubernetes 1.34 it needs the "
                "DynamicResourceAllocation feature gate",
            )
        return wire.RegistrationStatusResponse()

    async def serve(self, services: Services, readiness: Readiness) -> None:
        """Serves both sockets. The endpoint comes first, since kubelet dials it at registration."""
        registration = {wire.DESCRIPTOR.services_by_name["Registration"]: self}
        sockets = self.sockets

        async def until_renewal() -> None:
            self.serving.set(True)
            await self._renewals.changed(self._renewals.version)

        async def announce() -> None:
            await keep_served(
                sockets.registration, registration, readiness=readiness, while_served=until_renewal
            )

        await keep_served(sockets.endpoint, services, readiness=readiness, while_served=announce)

    async def follow_other_instances(self) -> None:
        """Removes killed instances' sockets, and registers again where kubelet needs that."""
        known: set[Sockets] = set()
        with FolderWatch([self.sockets.endpoint.parent], backstop=BACKSTOP_SECONDS) as folder:
            async for _ in folder.changes():
                others = self.sockets.instances() - {self.sockets}
                alive = {other for other in others if is_served(other.endpoint)}
                for dead in others - alive:
                    dead.remove()
                if (known | others) - alive and await self._kubelet_knows_drivers_by_name_only():
                    await asyncio.sleep(KUBELET_ROUND_SECONDS)
                    self._renewals.touch()
                known = alive
                # Only an instance that is killed leaves no trace in the folder.
                folder.backstop = BACKSTOP_SECONDS if alive else 12 * BACKSTOP_SECONDS

    async def _kubelet_knows_drivers_by_name_only(self) -> bool:
        """Before 1.33, the departure of one instance deregisters them all."""
        node: Node | None = await retrying("read the node", when=is_transient)(
            self.kube.find, NODES, self.node_name, Node
        )
        version = str(node.status.node_info.get("kubeletVersion", "")) if node else ""
        return 0 < minor_and_patch(version)[0] < 33
