"""What `--config` and `--device` hold: an inventory, generic-device-plugin's forms, or both."""

from collections.abc import Sequence
from pathlib import Path

from bayplan.common.documents import Value
from bayplan.hardware.inventory.binding import mapping
from bayplan.hardware.inventory.document import Inventory, one_document, parse_inventory

GENERIC_CONFIG = Path("/etc/generic-device-plugin/config.yaml")


def find_config(config: Path | None, devices: Sequence[str]) -> Path | None:
    """Given nothing, the file that generic-device-plugin would read, if there is one."""
    return config or (GENERIC_CONFIG if not devices and GENERIC_CONFIG.exists() else None)


def load_configuration(config: Path | None, devices: Sequence[str], domain: str) -> Inventory:
    """Raises ConfigError."""
    return parse_configuration(one_document(config) if config else None, devices, domain)


def parse_configuration(document: Value | None, devices: Sequence[str], domain: str) -> Inventory:
    """The values of --device are added to an inventory, and replace those of the other file."""
    generic = document if document and _is_generic(document) else None
    inventory = parse_inventory(document) if document and not generic else Inventory()
    if not generic and not devices:
        return inventory
    from bayplan.hardware.compat.config import with_generic_devices

    return with_generic_devices(inventory, generic, devices, domain)


def _is_generic(document: Value) -> bool:
    keys = mapping(document, "").keys()
    return "apiVersion" not in keys and bool(keys & {"devices", "device", "domain"})
