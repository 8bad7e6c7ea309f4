"""Measures what the device plugin's holders use of their GPUs, for `bayplan top`."""

from collections.abc import Sequence

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.reports.view import usage_file
from bayplan.device_plugin.settings import Settings
from bayplan.hardware.host import Host
from bayplan.node.containers.live import NodeContainers
from bayplan.node.holder_watch import HolderWatch
from bayplan.node.pods import NodePods
from bayplan.node.usage.gpu_usage import record_gpu_usage
from bayplan.node.usage.gpus import GpuHolding, driver_of


async def follow_gpu_usage(
    settings: Settings,
    watch: HolderWatch,
    containers: NodeContainers,
    pods: NodePods,
    leading: Latest[bool],
) -> None:
    await leading.until(bool)
    holdings: Latest[Sequence[GpuHolding]] = Latest([])
    sysroot, file = settings.sysroot, usage_file(settings.run_dir, "device-plugin")
    async with Supervisor() as tasks:
        tasks.start("gpu-samples", record_gpu_usage, holdings, containers, pods, sysroot, file)
        async for held in watch.held.watch():
            host = Host(sysroot)
            holdings.set(
                [
                    GpuHolding(key=h.key, device=device, pod_uid=h.pod_uid, containers=h.containers)
                    for h, device in held
                    if driver_of(host, device)
                ]
            )
