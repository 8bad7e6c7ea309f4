"""The device plugin in a case's own process, with a stand-in for kubelet."""

from contextlib import asynccontextmanager

from bayplan.common.flags import parse_flags
from bayplan.common.readiness import Readiness
from bayplan.device_plugin.service import device_plugin
from bayplan.device_plugin.settings import Settings
from hardware.lab import PATIENCE
from testkit.device_manager import device_manager, device_plugin_arguments
from testkit.devices import inventory_text
from testkit.processes import short_folder
from testkit.waiting import eventually


@asynccontextmanager
async def offering(*resources):
    """Each resource is the inside of a YAML flow mapping. Gives the stand-in."""
    with short_folder() as folder:
        (folder / "inventory.yaml").write_text(inventory_text(*resources))
        arguments = [*device_plugin_arguments(folder), f"--config={folder}/inventory.yaml"]
        settings = parse_flags(Settings, arguments, environment={})
        async with (
            device_manager(folder / "kubelet") as kubelet,
            device_plugin(settings, Readiness()),
        ):
            yield kubelet


async def sees(kubelet, resource, health):
    """Waits until the resource's list is exactly this: {id: healthy}. Gives the connection."""

    def listed():
        connection = kubelet.current(resource)
        assert (connection and connection.health) == health
        return connection

    return await eventually(listed, within=PATIENCE)
