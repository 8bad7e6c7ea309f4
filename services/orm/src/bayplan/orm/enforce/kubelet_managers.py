"""Whether kubelet sets cpusets itself, in which case the ORM must write none."""

from pathlib import Path

import grpc

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import wait_at_most
from bayplan.common.kubelet.pod_resources import PodResourcesClient

LONGEST_PAUSE_SECONDS = 60.0


class KubeletManagers:
    """Asks kubelet, which lists allocatable CPUs or memory only under a static manager."""

    def __init__(self, kubelet: PodResourcesClient) -> None:
        self.static = Latest("")
        """Says which of kubelet's managers sets cpusets; empty if neither is known to."""
        self._kubelet = kubelet
        self._last_answer = ""

    async def ask(self) -> None:
        """While kubelet is away, its last answer stands."""
        try:
            totals = await self._kubelet.allocatable()
        except grpc.aio.AioRpcError:
            return
        manager = "CPU" if totals.cpu_ids else "memory" if totals.memory else ""
        # A kubelet that has just started answers before its managers have.
        if manager or not self._last_answer:
            self.static.set(manager and f"kubelet's static {manager} manager is on")
        self._last_answer = manager

    async def run(self, socket: Path) -> None:
        """Ask often after kubelet starts, and seldom later: only a restart changes a policy."""
        with SocketWatcher(stat_interval=LONGEST_PAUSE_SECONDS) as sockets:
            known, pause = await sockets.present(socket), 1.0
            while True:
                await wait_at_most(pause, sockets.changed(socket, known))
                now = await sockets.present(socket)
                known, pause = now, min(2 * pause, LONGEST_PAUSE_SECONDS) if now == known else 1.0
                await self.ask()
