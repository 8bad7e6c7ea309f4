"""Puts the service together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog
from prometheus_client import REGISTRY

from bayplan.api.report.v1.types_pb2 import Machine
from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.tasks import Supervisor, wait_at_most
from bayplan.common.errors import ConfigError
from bayplan.common.flags import Duration, Interval, flag
from bayplan.common.kube.client import optional_client
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import reporting
from bayplan.common.rpc.server import keep_served
from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.topology import read_machine
from bayplan.hardware.topology_report import machine_message
from bayplan.node.pods import NodePods
from bayplan.podresources.admissions import Admissions
from bayplan.podresources.answers import Snapshots, exporter_services
from bayplan.podresources.clients import SOCKET
from bayplan.podresources.kubelet import Kubelet
from bayplan.podresources.metrics import HoldingsCollector
from bayplan.podresources.neighbours import Neighbours
from bayplan.podresources.publisher import Publisher
from bayplan.podresources.requests import DeviceRequests

log = structlog.get_logger()
FIRST_NEWS_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Settings(NodeServiceSettings):
    """Serves kubelet's PodResources API, merged with what bayplan's other services gave out."""

    max_age: Duration = flag(0.5, "The longest that an answer of kubelet's is reused; 0 for never.")
    poll_interval: Interval = flag(2.0, "How often to look for changes that touch no file.")
    cgroup_root: Path | None = flag(None, "Without it: <sysroot>/sys/fs/cgroup.")

    @property
    def socket(self) -> Path:
        return self.run_dir / "pod-resources" / f"{SOCKET}.sock"


@asynccontextmanager
async def service(settings: Settings, readiness: Readiness) -> AsyncIterator[None]:
    layout = KubeletLayout(settings.kubelet_dir)
    if settings.socket.resolve() == layout.pod_resources_socket.resolve():
        raise ConfigError("--run-dir is kubelet's folder: this would replace kubelet's own socket")
    async with AsyncExitStack() as stack:
        reporter = await stack.enter_async_context(reporting("podresources", settings, readiness))
        client = await stack.enter_async_context(optional_client(settings, "podresources"))
        pods = NodePods(client, settings.node_name) if client else None
        cgroup_root = settings.cgroup_root or settings.sysroot / "sys/fs/cgroup"
        folders = stack.enter_context(FolderWatch(backstop=settings.poll_interval))
        admissions = Admissions(layout, cgroup_root, pods, folders)
        kubelet = Kubelet(layout, admissions, max_age=settings.max_age)
        stack.push_async_callback(kubelet.close)
        if not admissions.cgroups.list():
            log.warning("no answer is cached until kubelet's cgroups are here", folder=cgroup_root)
        machine = await asyncio.to_thread(_machine, settings.sysroot)
        neighbours = Neighbours(settings.run_dir, admissions.cgroups, pods, machine)
        snapshots = Snapshots(kubelet.pods, neighbours)
        publisher = Publisher(
            kubelet=kubelet,
            neighbours=neighbours,
            snapshots=snapshots,
            requests=DeviceRequests(client) if client else None,
            reporter=reporter,
            readiness=readiness,
            poll_interval=settings.poll_interval,
        )
        collector = HoldingsCollector(reporter.report)
        REGISTRY.register(collector)
        stack.callback(REGISTRY.unregister, collector)

        tasks = await stack.enter_async_context(Supervisor())
        neighbours.start(tasks, on_change=folders.wake)
        # Answers given sooner would show pinned CPUs as free, and finished pods as holders.
        await wait_at_most(FIRST_NEWS_SECONDS, neighbours.first_news())
        tasks.start("publish-holdings", publisher.run, folders)
        services = exporter_services(kubelet, neighbours, snapshots)
        readiness.set("its socket", met=False)

        async def ready() -> None:
            readiness.set("its socket", met=True)
            await asyncio.Event().wait()

        tasks.start(
            "serve-exporters",
            lambda: keep_served(settings.socket, services, readiness=readiness, while_served=ready),
        )
        yield


def _machine(sysroot: Path) -> Machine:
    try:
        return machine_message(read_machine(sysroot))
    except (ConfigError, OSError) as error:
        log.warning("CPUs are reported without their NUMA nodes", error=str(error))
        return Machine()
