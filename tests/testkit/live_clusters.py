"""Literal nodes, slices and claims, as `plan --cluster` and `explain` would read them."""

import msgspec

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.cli.cluster.live import LiveCluster
from bayplan.common.kube.objects import AnyObject
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.classes import DeviceClass
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE, pools_of
from bayplan.dra.snapshot import Snapshot
from bayplan.placement.grants import CLAIMS_DRIVER

CPU_CLASS = DeviceClass(CLAIMS_DRIVER, (f'device.driver == "{CLAIMS_DRIVER}"',))


def node_state(name="n1", allocatable=None, **fields):
    room = {"cpu": "8", "memory": "32Gi", "pods": "110"} | (allocatable or {})
    return NodeState(name=name, allocatable=room, **{"ready": True, "has_synced": True} | fields)


def slice_of(driver, node, devices):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return AnyObject(spec={"driver": driver, "nodeName": node, "pool": pool, "devices": devices})


def cpu_slice(node, *cpus):
    devices = [
        {
            "name": f"numa-{numa}",
            "allowMultipleAllocations": True,
            "attributes": {NUMA_NODE_ATTRIBUTE: {"int": numa}},
            "capacity": {
                "cpu": {"value": count},
                "memory": {"value": "4Gi", "requestPolicy": {"default": "0"}},
            },
        }
        for numa, count in enumerate(cpus)
    ]
    return slice_of(CLAIMS_DRIVER, node, devices)


def holding(pod, driver, node, device, **amounts):
    """A claim that the pod, as namespace/name, has."""
    namespace, name = pod.split("/")
    result = {"driver": driver, "pool": node, "device": device}
    result |= {"shareID": "share", "consumedCapacity": amounts} if amounts else {}
    status = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": name}],
    }
    metadata = {"namespace": namespace, "name": f"{name}-{device}"}
    return msgspec.convert({"metadata": metadata, "status": status}, ResourceClaim)


def live(nodes, *classes, slices=(), claims=(), rules=(), minor=37, specs=None, without=""):
    snapshot = Snapshot(
        pools=pools_of(slices, rules),
        classes={each.name: each for each in classes},
        claims=claims,
        minor=minor,
    )
    return LiveCluster(nodes, snapshot, {n.name: {} for n in nodes} | (specs or {}), without)
