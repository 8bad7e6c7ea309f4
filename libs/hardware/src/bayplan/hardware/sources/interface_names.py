"""Finds a PCI function by the name of its interface, which may be renamed or move into a pod."""

from contextlib import suppress

from bayplan.hardware.host import Host
from bayplan.hardware.sources.netlink import main_name
from bayplan.hardware.sources.pci_function import Function, functions
from bayplan.hardware.this_boot import BootRecords


def address_named(host: Host, name: str) -> str:
    """Empty if no function has had an interface of this name, or altname, since the boot."""
    saved = BootRecords(host.state_dir, "interface-names", str)
    if "names" not in host.memory:
        host.memory["names"] = saved.load()
    last: str = host.memory["names"].get(name, "")
    if last and host.stat((known := Function(host, last)).folder) and not known.interfaces:
        return last  # It is in a pod or on VFIO, and another card may have been given the name.
    if "addresses" not in host.cache:
        host.cache["addresses"] = {n: f.address for f in functions(host) for n in f.interfaces}
    addresses: dict[str, str] = host.cache["addresses"]
    now = addresses.get(name) or addresses.get(main_name(host, name), "")
    if now and now != last:
        with suppress(OSError):  # A full disk must not cost the devices.
            saved.save(name, now)
        host.memory["names"][name] = now
    elif not now and last and (renamed := Function(host, last).interfaces):
        host.note(f"{name} is now called {renamed[0]}; say so in the file before the node reboots")
    return now or last
