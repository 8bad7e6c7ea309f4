"""Files that keep a container from starting on a stranger's device, even with no service running.

A CDI spec must name a real path such as /dev/ttyUSB0, which the next device to be plugged in will
have. So the spec also mounts files that go with the device. They give access to nothing more.
"""

from bayplan.hardware.device import Device, Mount

FOLDER = "/dev/.bayplan"
"""In the container."""


def raw_usb_nodes(device: Device) -> set[str]:
    """Each plug gets a new one."""
    return {name for name in device.hardware | device.proofs if name.startswith("/dev/bus/usb/")}


def proof_mounts(device: Device, name: str) -> list[Mount]:
    """The runtime fails a start if one is missing, also of a container that it created earlier."""
    paths = {node.host_path for node in device.nodes if node.host_path in device.links}
    return [
        Mount(path, f"{FOLDER}/{name}-{number}", read_only=True)
        for number, path in enumerate(sorted(paths | device.proofs | raw_usb_nodes(device)))
    ]
