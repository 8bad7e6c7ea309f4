"""Puts together all that the driver does with GPUs' figures: limits, and usage for `top`."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, first_of
from bayplan.common.kube.events import EventRecorder
from bayplan.common.reports.view import usage_file
from bayplan.dra_driver.limits.enforcer import Enforcer
from bayplan.dra_driver.limits.gpu_claims import GpuClaims
from bayplan.dra_driver.limits.means import Enforcement
from bayplan.dra_driver.limits.runtime import LimitingPlugin
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.node.containers.live import NodeContainers
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.usage.gpu_usage import record_gpu_usage

T = TypeVar("T")


async def watch_gpus(
    settings: Settings,
    prepared: PreparedClaims,
    pods: PodSources,
    containers: NodeContainers,
    events: EventRecorder,
    enforcement: Latest[Mapping[DeviceKey, Enforcement]],
    leading: Latest[bool],
) -> None:
    """Limits and measures GPUs, in the instance that is `leading`. Keeps `enforcement` current."""
    await leading.until(bool)
    sysroot, node_root = settings.sysroot, settings.node_root or settings.sysroot
    claims = GpuClaims(prepared, pods, sysroot)
    enforcer = Enforcer(claims, containers, pods.watched, events, enforcement, sysroot, node_root)
    plugin = LimitingPlugin(node_root / "run/nri/nri.sock", enforcer)
    file = usage_file(settings.run_dir, "dra-driver")
    async with Supervisor() as tasks:
        tasks.start("gpu-claims", claims.run)
        tasks.start("gpu-limits", enforcer.run)
        tasks.start("gpu-cgroups", _run_while, claims.shared_cards, bool, containers.run)
        # No other node's pods should wait for a plugin that has nothing to do.
        tasks.start("gpu-nri", _run_while, enforcement, _any_by_driver, plugin.run)
        await tasks.start(
            "gpu-usage", record_gpu_usage, claims.holdings, containers, pods.watched, sysroot, file
        )


def _any_by_driver(cards: Mapping[DeviceKey, Enforcement]) -> bool:
    return any(each.by == "driver" for each in cards.values())


async def _run_while(
    value: Latest[T], holds: Callable[[T], bool], work: Callable[[], Coroutine[Any, Any, object]]
) -> None:
    while True:
        await value.until(holds)
        await first_of(work(), value.until(lambda now: not holds(now)))
