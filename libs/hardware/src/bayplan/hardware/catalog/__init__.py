"""The catalog: one door's resources, each with the devices that it has now.

An *entry* is one resource with its devices. Each resource has a task of its own, which scans the
source, runs the health probe, and waits for a reason to scan again: a change in a folder that the
scan read, an event from the kernel, or a value from the source's own `watch`. So a slow source or
probe delays only its own resource. The entries are merged into one value, which the service
watches.

A device that two resources match belongs to the earlier in the inventory, and is unhealthy in the
later. The two may be at different doors, so a service also scans the other door's resources.
"""

from bayplan.hardware.catalog.live import Catalog, catalog, scan_once
from bayplan.hardware.scan import Entry

__all__ = ["Catalog", "Entry", "catalog", "scan_once"]
