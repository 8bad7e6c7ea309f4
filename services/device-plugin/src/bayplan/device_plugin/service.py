"""Puts the service together. `controller.Controller.step` is where the work is done."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import optional_client
from bayplan.common.kube.events import EventRecorder
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import reporting, withdraw_report
from bayplan.device_plugin.controller import Controller
from bayplan.device_plugin.cpu_room import CpuRoom
from bayplan.device_plugin.gpu_usage import follow_gpu_usage
from bayplan.device_plugin.holders import Holders
from bayplan.device_plugin.host_files import HostFiles
from bayplan.device_plugin.manager import PluginManager
from bayplan.device_plugin.settings import Settings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.configuration import find_config, parse_configuration
from bayplan.hardware.inventory.live import live_inventory
from bayplan.node.holder_watch import HolderWatch
from bayplan.node.ledger.ledger import door_ledger
from bayplan.node.twins import without_twins

NAME = "device-plugin"


@asynccontextmanager
async def device_plugin(settings: Settings, readiness: Readiness) -> AsyncIterator[None]:
    files = HostFiles(
        settings.sysroot, settings.cdi_root, settings.socket_dir, always_cdi=settings.cdi
    )
    if settings.cleanup:
        files.remove(files.unused((), {}))
        withdraw_report(settings.run_dir, NAME)
        raise SystemExit(0)
    settings = replace(settings, config=find_config(settings.config, settings.device))
    parse = partial(parse_configuration, devices=settings.device, domain=settings.domain)
    manager = PluginManager(socket_dir=settings.socket_dir, check_interval=settings.check_interval)
    async with (
        optional_client(settings, NAME) as client,
        live_inventory("device-plugin", settings, client, parse=parse) as inventory,
        catalog(inventory, "device-plugin", settings, client) as found,
        reporting(NAME, settings, readiness) as reporter,
        door_ledger(settings, "device-plugin") as ledger,
        without_twins(found, ledger.may_be_held, settings, NAME) as devices,
    ):
        files.runtime = lambda: inventory.value.runtime
        holders = Holders(settings, client, ledger.containers)
        pods = holders.pods
        events = EventRecorder(client, component=f"bayplan-{NAME}", node_name=settings.node_name)
        watch = HolderWatch(pods, ledger, events, reporter, settings.state_dir, "DeviceUnhealthy")
        cpu_room = CpuRoom(settings.run_dir, holders)
        controller = Controller(
            catalog=devices,
            ledger=ledger,
            holders=holders,
            watch=watch,
            manager=manager,
            files=files,
            cpu_room=cpu_room,
            reporter=reporter,
            sysroot=settings.sysroot,
        )

        async def follow_readiness() -> None:
            async for waiting in manager.unregistered.watch():
                readiness.set("registration with kubelet", met=not waiting)

        try:
            async with manager, Supervisor() as tasks:
                await holders.read_checkpoint()
                await controller.step()
                readiness.set("registration with kubelet", met=not manager.unregistered.value)
                tasks.start("readiness", follow_readiness)
                tasks.start("holders", holders.run)
                tasks.start("holder-watch", watch.run)
                tasks.start("orm-report", cpu_room.run)
                tasks.start("events", events.run)
                tasks.start("lists", controller.run)
                if pods:
                    usage = settings, watch, ledger.containers, pods, reporter.leading
                    tasks.start("gpu-usage", follow_gpu_usage, *usage)
                yield
        finally:
            # The ledger gives up what is not held, so it must know of the very last Allocate.
            await holders.read_checkpoint()
            controller.tell_ledger()
