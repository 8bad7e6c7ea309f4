"""Tries a suggestion's keys as a service would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from bayplan.common.documents import parse_values
from bayplan.common.errors import ConfigError
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.document import parse_inventory
from bayplan.hardware.scan import scan_resource


def devices_of(keys: Mapping[str, Any], sysroot: Path) -> tuple[Device, ...]:
    """None are found if a device's odd name makes the keys invalid."""
    resource = {"name": "example.com/trial", **keys}
    document = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory", "resources": [resource]}
    try:
        [value] = parse_values(msgspec.json.encode(document), "discover")
        return scan_resource(parse_inventory(value).resources[0], Host(sysroot)).devices or ()
    except (ConfigError, UnicodeError):
        return ()
