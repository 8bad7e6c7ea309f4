"""Nodes with no kubelet, with the slices that bayplan's two drivers would publish for them."""

from bayplan.dra.driver import Features
from bayplan.dra.publish.slices import slice_contents
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.orm.claims.driver import numa_device
from bayplan.placement import NumaGrant

DRA = {"apiVersion": "resource.k8s.io/v1"}
DRIVER, CPUS = "devices.bayplan.dev", "cpus.bayplan.dev"
GPU, NIC = "example.com/gpu", "example.com/nic"


def device_classes():
    selectors = {CPUS: f'device.driver == "{CPUS}"'} | {
        name: f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].resource == "{name}"'
        for name in (GPU, NIC)
    }
    return [
        DRA
        | {
            "kind": "DeviceClass",
            "metadata": {"name": ".".join(reversed(name.split("/")))},
            "spec": {"selectors": [{"cel": {"expression": selector}}]}
            | ({} if name == CPUS else {"extendedResourceName": name}),
        }
        for name, selector in selectors.items()
    ]


def gpu_node(name, cpus=(16, 16), gpus=(0, 0, 1, 1), nics=(), *, gib=64, step=1, **more):
    """`cpus` has each NUMA node's offer, and `gpus` and `nics` each device's NUMA node.

    With `claims` False no ORM offers the CPUs. `room` adds to the Node's allocatable.
    """
    room = {"pods": "110", "cpu": str(sum(cpus) + 1), "memory": f"{gib * len(cpus)}Gi"}
    room |= more.get("room", {})
    ready = [{"type": "Ready", "status": "True"}]
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"node": name} | more.get("labels", {})},
        "spec": {"taints": more.get("taints", [])},
        "status": {"capacity": room, "allocatable": room, "conditions": ready},
    }
    devices = [
        {
            "name": f"{resource[-3:]}{number}",
            "attributes": {"resource": {"string": resource}}
            | {"id": {"string": f"{resource[-3:]}{number}"}}
            | ({} if numa is None else {NUMA_NODE_ATTRIBUTE: {"int": numa}}),
        }
        for resource, places in ((GPU, gpus), (NIC, nics))
        for number, numa in enumerate(places)
    ]
    offers = [
        numa_device(NumaGrant(numa, count // step * step, {"memory": gib << 30}), step)
        for numa, count in enumerate(cpus)
    ]
    features = Features(consumable_capacity=True)
    contents = {DRIVER: [{"devices": devices}]}
    if more.get("claims", True):
        contents[CPUS] = slice_contents(offers, driver=CPUS, version="v1", features=features)
    return [node] + [
        DRA
        | {
            "kind": "ResourceSlice",
            "metadata": {"name": f"{name}-{driver}-{number}"},
            "spec": content
            | {"driver": driver, "nodeName": name}
            | {"pool": {"name": name, "generation": 1, "resourceSliceCount": len(slices)}},
        }
        for driver, slices in contents.items()
        for number, content in enumerate(slices)
    ]
