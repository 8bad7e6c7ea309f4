"""Offers devices to kubelet as extended resources: the service, and its library.

async with PluginManager() as manager:
    manager.add_plugin("example.com/nic", 4)
    await manager.wait_ready()
"""

from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.device_plugin.listing import DeviceList
from bayplan.device_plugin.manager import PluginManager
from bayplan.device_plugin.plugin import Plugin
from bayplan.device_plugin.server import AllocationError, Server
from bayplan.hardware.device import Device, DeviceNode, Mount

__all__ = [
    "AllocationError",
    "Device",
    "DeviceList",
    "DeviceNode",
    "Mount",
    "Plugin",
    "PluginManager",
    "Server",
    "SocketWatcher",
]
