"""Device-info files, in which Multus and its CNI plugins read about a PCI function."""

import json
from collections.abc import Mapping

from bayplan.hardware.device import Attribute

FOLDER = "/var/run/k8s.cni.cncf.io/devinfo/dp"
_FIELDS = {"pciBusID": "pci-address", "pfBusID": "pf-pci-address", "rdma": "rdma-device"}


def file_name(resource: str, device_id: str) -> str:
    return f"{resource}-{device_id}-device.json".replace("/", "-")


def content(attributes: Mapping[str, Attribute]) -> bytes:
    pci = {field: attributes[name] for name, field in _FIELDS.items() if name in attributes}
    return json.dumps({"type": "pci", "version": "1.1.0", "pci": pci}).encode()
