"""The inventory: the operator's file of resources and placement settings.

`document` parses it into the dataclasses of `resource` and `placement`, by way of `binding`, which
names the file and line of each mistake. Nothing here looks at hardware: a file that is valid on one
node is valid on all. `live` keeps a service's inventory current as the file is edited.
"""

from bayplan.hardware.inventory.document import Inventory, load_inventory
from bayplan.hardware.inventory.placement import PlacementConfig
from bayplan.hardware.inventory.resource import Resource

__all__ = ["Inventory", "PlacementConfig", "Resource", "load_inventory"]
