"""What one resource advertises, and what a container gets for the ids that kubelet picks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from bayplan.hardware.device import Device, container_env, kept_apart, replica_ids
from bayplan.hardware.inventory.limits import KUBELET_LIST_BYTES
from bayplan.hardware.sources.count import Count, parse_count
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire

MAX_ADVERTISED_ID_LENGTH = 63


class DeviceList:
    """Devices by advertised id; never changed. Raises ValueError if kubelet would refuse it."""

    def __init__(self, devices: Mapping[str, Device]) -> None:
        self.devices: Mapping[str, Device] = dict(devices)
        message = wire.ListAndWatchResponse()
        for id_, device in self.devices.items():
            if not 0 < len(id_) <= MAX_ADVERTISED_ID_LENGTH:
                raise ValueError(
                    f"the id {id_!r} is not 1 to {MAX_ADVERTISED_ID_LENGTH} characters"
                )
            listed = message.devices.add(
                ID=id_, health="Healthy" if device.healthy else "Unhealthy"
            )
            if device.numa_node is not None and device.numa_node >= 0:
                listed.topology.nodes.add(ID=device.numa_node)
        self.serialised = message.SerializeToString()
        if len(self.serialised) > KUBELET_LIST_BYTES:
            raise ValueError(
                f"a list of {len(self.devices):,} ids is over kubelet's limit of 4 MiB"
            )

    @classmethod
    def of(cls, devices: Iterable[Device], *, replicas: int = 1) -> Self:
        return cls({id_: each for each in devices for id_ in replica_ids(each.id, replicas)})

    @classmethod
    def counted(cls, count: int) -> Self:
        """NIC-0, NIC-1 and so on, each giving a variable NIC-<position in the request>."""
        parse_count(str(count))
        return cls.of(Count(count).devices(count))


def container_response(devices: Sequence[Device]) -> wire.ContainerAllocateResponse:
    """What several of the devices have in common, such as a control node, is given once."""
    devices = kept_apart(devices)
    response = wire.ContainerAllocateResponse(envs=container_env(devices))
    nodes = dict.fromkeys(node for device in devices for node in device.nodes)
    mounts = dict.fromkeys(mount for device in devices for mount in device.mounts)
    for node in nodes:
        response.devices.add(
            host_path=node.host_path,
            container_path=node.container_path,
            permissions=node.permissions,
        )
    for mount in mounts:
        response.mounts.add(
            host_path=mount.host_path,
            container_path=mount.container_path,
            read_only=mount.read_only,
        )
    for name in dict.fromkeys(name for device in devices for name in device.cdi_names):
        response.cdi_devices.add(name=name)
    return response
