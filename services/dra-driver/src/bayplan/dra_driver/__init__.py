"""A DRA driver for every device in the inventory.

async with node_server(Settings(config=Path("inventory.yaml"))) as server:
    async for devices in server.watch_devices():
        ...
"""

from bayplan.dra_driver.claims import Ref, RefusedError
from bayplan.dra_driver.server import ListedDevice, NodeServer, PreparedDevice
from bayplan.dra_driver.service import node_server
from bayplan.dra_driver.settings import Settings

__all__ = [
    "ListedDevice",
    "NodeServer",
    "PreparedDevice",
    "Ref",
    "RefusedError",
    "Settings",
    "node_server",
]
