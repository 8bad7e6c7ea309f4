"""Koordinator's Device object: the node's GPUs, with their model and driver as labels."""

import re
from collections.abc import Mapping, Sequence

from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Node
from bayplan.common.reports.view import NOT_DEPLOYED, ReportView
from bayplan.informer.objects import DEVICES
from bayplan.informer.topology.ledger import report_of
from bayplan.informer.topology.ownership import merge_metadata, noted, written_before

MODEL_LABEL = "node.koordinator.sh/gpu-model"
DRIVER_LABEL = "node.koordinator.sh/gpu-driver-version"
MAX_GPUS = 256
_DOORS = ("device-plugin", "dra-driver")


def describe_gpus(node: Node, reports: Mapping[str, ReportView]) -> Json | None:
    """None while it is unknown which there are."""
    views = [reports.get(door, ReportView()) for door in _DOORS]
    deployed = [view for view in views if view.freshness != NOT_DEPLOYED]
    if not deployed or not all(view.report for view in deployed):
        return None
    plugin, dra = (report_of(reports, door) for door in _DOORS)
    replicas: dict[str, list[Device]] = {}
    for device in (*plugin.devices.devices, *dra.claims.devices):
        if device.attributes.get("type") == "gpu":
            name = device.attributes.get("uuid") or device.physical_id or device.id
            replicas.setdefault(re.sub(r"[^\w.:/=-]", "-", name[:253]), []).append(device)
    gpus = sorted(replicas.items())[:MAX_GPUS]
    model, driver = model_and_driver([devices[0] for _, devices in gpus])
    entries = [_entry(name, devices) for name, devices in gpus]
    return {
        "apiVersion": DEVICES.api_version,
        "kind": "Device",
        "metadata": {
            "name": node.metadata.name,
            "labels": {k: v for k, v in ((MODEL_LABEL, model), (DRIVER_LABEL, driver)) if v},
            "annotations": noted(name for name, _ in gpus),
            "ownerReferences": [node.owner_reference],
        },
        "spec": {"devices": sorted(entries, key=lambda entry: entry.get("minor", -1))},
    }


def merge_gpus(current: Json | None, wanted: Json) -> Json | None:
    """Other writers keep their labels and devices. A node that never had a GPU gets no object."""
    ours = written_before(current or {}) | written_before(wanted)
    if not ours:
        return current
    current = current or {}
    spec = current.get("spec", {})
    theirs = [each for each in spec.get("devices", ()) if each.get("id") not in ours]
    return {
        **current,
        **wanted,
        "metadata": merge_metadata(current, wanted, labels=(MODEL_LABEL, DRIVER_LABEL)),
        "spec": spec | {"devices": wanted["spec"]["devices"] + theirs},
    }


def model_and_driver(gpus: Sequence[Device]) -> tuple[str, str]:
    """The model and the driver's version, as label values. Both are empty for mixed models."""
    models = {gpu.attributes.get("model", "") for gpu in gpus}
    if len(models) != 1:
        return "", ""
    model, driver = models.pop().replace("NVIDIA ", ""), gpus[0].attributes.get("driverVersion", "")
    return _label_value(model), _label_value(driver)


def _label_value(text: str) -> str:
    return re.sub("[^A-Za-z0-9._-]+", "-", text)[:63].strip("._-")


def _entry(name: str, replicas: Sequence[Device]) -> Json:
    device, attributes = replicas[0], replicas[0].attributes
    resources = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    if re.fullmatch("[0-9]{1,18}", memory := attributes.get("memoryBytes", "")):
        resources["koordinator.sh/gpu-memory"] = memory
    health = all(replica.healthy for replica in replicas)
    entry: Json = {"type": "gpu", "id": name, "health": health, "resources": resources}
    if re.fullmatch("[0-9]{1,9}", minor := attributes.get("minor", "")):
        entry["minor"] = int(minor)
    if device.HasField("numa_node") or "pciBusID" in attributes:
        entry["topology"] = {
            "socketID": -1,
            "nodeID": device.numa_node if device.HasField("numa_node") else -1,
            "pcieID": attributes.get("pcieRoot", "")[:64],
            "busID": attributes.get("pciBusID", "")[:64],
        }
    return entry
