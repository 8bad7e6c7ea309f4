"""Koordinator's Device object: the node's GPUs, with their model and driver as labels."""

import re
from collections.abc import Mapping, Sequence

from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Node
from bayplan.common.reports.view import NOT_DEPLOYED, ReportView
from bayplan.informer.objects import DEVICES
from bayplan.informer.topology.ownership import is_as_written, merge_metadata, noted, written_before
from bayplan.node.holdings.from_reports import report_of

MODEL_LABEL = "node.koordinator.sh/gpu-model"
DRIVER_LABEL = "node.koordinator.sh/gpu-driver-version"
MAX_GPUS = 256
_DOORS = ("device-plugin", "dra-driver")


def describe_gpus(node: Node, reports: Mapping[str, ReportView]) -> Json | None:
    """The Device object that the reports call for; None while it is unknown which GPUs there are.

    Koordinator's scheduler files GPUs by their minor number, and crashes on an entry without one.
    So a GPU whose minor is unknown, or is an earlier GPU's, is left out.
    """
    views = [reports.get(door, ReportView()) for door in _DOORS]
    deployed = [view for view in views if view.freshness != NOT_DEPLOYED]
    if not deployed or not all(view.report for view in deployed):
        return None
    plugin, dra = (report_of(reports, door) for door in _DOORS)
    replicas: dict[str, list[Device]] = {}
    for device in (*plugin.devices.devices, *dra.claims.devices):
        has_minor = re.fullmatch("[0-9]{1,9}", device.attributes.get("minor", ""))
        if device.attributes.get("type") == "gpu" and has_minor:
            name = device.attributes.get("uuid") or device.physical_id or device.id
            replicas.setdefault(re.sub(r"[^\w.:/=-]", "-", name[:253]), []).append(device)
    by_minor = {
        int(devices[0].attributes["minor"]): (name, devices)
        for name, devices in sorted(replicas.items(), reverse=True)
    }
    gpus = [by_minor[minor] for minor in sorted(by_minor)[:MAX_GPUS]]
    model, driver = model_and_driver([devices[0] for _, devices in gpus])
    return {
        "apiVersion": DEVICES.api_version,
        "kind": "Device",
        "metadata": {
            "name": node.metadata.name,
            "labels": {k: v for k, v in ((MODEL_LABEL, model), (DRIVER_LABEL, driver)) if v},
            "ownerReferences": [node.owner_reference],
        },
        "spec": {"devices": [_entry(name, devices) for name, devices in gpus]},
    }


def merge_gpus(current: Json | None, wanted: Json) -> Json | None:
    """Our entries beside other writers'. A GPU that another writer lists is left to that writer.

    A node that never had a GPU of ours gets no object.
    """
    found = current or {}
    spec, noted_ids = found.get("spec", {}), written_before(found)
    theirs = [
        each
        for each in spec.get("devices", ())
        if not (each.get("id") in noted_ids and is_as_written(found, each))
    ]
    their_gpus = [each for each in theirs if each.get("type") == "gpu"]
    taken = {each.get(key) for each in their_gpus for key in ("id", "minor")}
    ours = [each for each in wanted["spec"]["devices"] if not {each["id"], each["minor"]} & taken]
    if not (ours or noted_ids):
        return current
    # The labels describe the node's GPUs, so they are the other writer's too, if it lists any.
    labels = {} if their_gpus else wanted["metadata"]["labels"]
    annotations = noted((each["id"] for each in ours), ours)
    metadata = wanted["metadata"] | {"labels": labels, "annotations": annotations}
    owned = () if their_gpus else (MODEL_LABEL, DRIVER_LABEL)
    return {
        **found,
        **wanted,
        "metadata": merge_metadata(found, {"metadata": metadata}, labels=owned),
        "spec": spec | {"devices": ours + theirs},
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
    entry["minor"] = int(attributes["minor"])
    if device.HasField("numa_node") or "pciBusID" in attributes:
        entry["topology"] = {
            "socketID": -1,
            "nodeID": device.numa_node if device.HasField("numa_node") else -1,
            "pcieID": attributes.get("pcieRoot", "")[:64],
            "busID": attributes.get("pciBusID", "")[:64],
        }
    return entry
