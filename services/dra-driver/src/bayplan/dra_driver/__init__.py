"""A DRA driver for every device in the inventory, built on the kit in `bayplan.dra`.

    offer    The inventory's devices on this node, under the names and attributes that DRA allows.
    replica  One of the shares of a device that several claims may hold at once.
    record   What is stored of a prepared claim: its pods, and a grant for each of its devices.
    step     One kind of set-up, which is applied for each grant and undone when the claim goes.
    spec     A claim's CDI file, from which the runtime gives a container its devices.

`publish` turns the offer into ResourceSlices. `prepare` answers kubelet: it checks that a claim's
devices are free, stores the record, runs the `steps` and writes the spec. `state` owns the records
and the specs. `status` tells people what is held and what went wrong.

    async with node_server(Settings(config=Path("inventory.yaml"))) as server:
        async for devices in server.watch_devices():
            ...
"""

from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.driver import PreparedDevice
from bayplan.dra_driver.server import ListedDevice, NodeServer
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
