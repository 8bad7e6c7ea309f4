"""The names of vendors and products, from the usb.ids and pci.ids that most systems have."""

import gzip
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bayplan.hardware.discover.suggestion import Model
from bayplan.hardware.host import Host

FOLDERS = ("/usr/share/hwdata", "/usr/share/misc", "/usr/share", "/var/lib/usbutils")


class IdDatabases:
    """Looks up what a vendor and product id are called."""

    def __init__(self, roots: Sequence[Path]) -> None:
        """The first of `roots` that has a database supplies it."""
        self._texts = {bus: _read(roots, f"{bus}.ids") for bus in ("usb", "pci")}

    def name_of(self, model: Model) -> str:
        """Such as "Silicon Labs CP210x UART Bridge". Empty if nothing names it."""
        vendor, product = re.escape(model.vendor), re.escape(model.product)
        # A vendor's line is followed by a line for each product, which begins with a tab.
        block = re.search(rf"(?m)^{vendor} +(.*)((?:\n[\t#].*)*)", self._texts[model.bus])
        listed = block and re.search(rf"(?m)^\t{product} +(.*)", block[2])
        name = " ".join(each[1].strip() for each in (block, listed) if each)
        return ", ".join(dict.fromkeys(filter(None, [model.own_name, name])))


def _read(roots: Sequence[Path], name: str) -> str:
    for host in map(Host, roots):
        for folder in FOLDERS:
            with suppress(OSError):
                return host.path(f"{folder}/{name}").read_text("utf-8", "replace")
            with suppress(OSError, EOFError):
                packed = host.path(f"{folder}/{name}.gz").read_bytes()
                return gzip.decompress(packed).decode(errors="replace")
    return ""
