"""What one resource advertises, and what a container gets for the ids that kubelet picks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from bayplan.hardware.device import Device, container_env, device_id_of, kept_apart
from bayplan.hardware.inventory.limits import KUBELET_LIST_BYTES
from bayplan.hardware.sources.count import Count, parse_count
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire

MAX_ADVERTISED_ID_LENGTH = 63
_REPLICA_NUMBER = re.compile("[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class AdvertisedIds(Mapping[str, Device]):
    """Devices by advertised id. A replica's id is worked out when it is needed, and not stored."""

    devices: Mapping[str, Device] = field(default_factory=dict)
    """By their own id. Each has `replicas` advertised ids."""
    replicas: int = 1
    exceptions: Mapping[str, Device] = field(default_factory=dict)
    """Ids that differ from their device's other replicas, or that no device has."""

    def is_replica(self, id_: str) -> bool:
        device_id, _, number = id_.rpartition("::")
        return id_ in self.devices or (
            device_id in self.devices
            and _REPLICA_NUMBER.fullmatch(number) is not None
            and int(number) < self.replicas
        )

    def of_device(self, device_id: str, *, reverse: bool = False) -> Iterator[str]:
        numbers = range(self.replicas)
        for number in reversed(numbers) if reverse else numbers:
            yield f"{device_id}::{number}" if number else device_id

    def counted(self) -> Iterator[tuple[Device, int]]:
        """Each device or exception, with the number of ids that it stands for."""
        excepted = Counter(device_id_of(id_) for id_ in self.exceptions if self.is_replica(id_))
        for id_, device in self.devices.items():
            if count := self.replicas - excepted[id_]:
                yield device, count
        yield from ((device, 1) for device in self.exceptions.values())

    def pairs(self) -> Iterator[tuple[str, Device]]:
        """`items()`, without a look-up for each."""
        for device_id, device in self.devices.items():
            for id_ in self.of_device(device_id):
                yield id_, self.exceptions.get(id_, device)
        yield from (each for each in self.exceptions.items() if not self.is_replica(each[0]))

    def __getitem__(self, id_: str) -> Device:
        if device := self.exceptions.get(id_) or self.devices.get(id_):
            return device
        if not self.is_replica(id_):
            raise KeyError(id_)
        return self.devices[device_id_of(id_)]

    def __iter__(self) -> Iterator[str]:
        return (id_ for id_, _ in self.pairs())

    def __len__(self) -> int:
        others = sum(not self.is_replica(id_) for id_ in self.exceptions)
        return len(self.devices) * self.replicas + others


class DeviceList:
    """Devices by advertised id; never changed. Raises ValueError if kubelet would refuse it."""

    def __init__(self, devices: Mapping[str, Device]) -> None:
        self.ids = devices if isinstance(devices, AdvertisedIds) else AdvertisedIds(dict(devices))
        self.devices: Mapping[str, Device] = self.ids
        # Serialised messages can be joined, so no message of all the ids is ever in memory.
        serialised = bytearray()
        for id_, device in self.ids.pairs():
            if not 0 < len(id_) <= MAX_ADVERTISED_ID_LENGTH:
                raise ValueError(
                    f"the id {id_!r} is not 1 to {MAX_ADVERTISED_ID_LENGTH} characters"
                )
            message = wire.ListAndWatchResponse()
            listed = message.devices.add(ID=id_, health="Unhealthy" if device.fault else "Healthy")
            if device.numa_node is not None and device.numa_node >= 0:
                listed.topology.nodes.add(ID=device.numa_node)
            serialised += message.SerializeToString()
            if len(serialised) > KUBELET_LIST_BYTES:
                raise ValueError(f"a list of {len(devices):,} ids is over kubelet's limit of 4 MiB")
        self.serialised = bytes(serialised)

    @classmethod
    def of(cls, devices: Iterable[Device], *, replicas: int = 1) -> Self:
        return cls(AdvertisedIds({device.id: device for device in devices}, max(replicas, 1)))

    @classmethod
    def counted(cls, count: int) -> Self:
        """NIC-0, NIC-1 and so on, each giving a variable NIC-<position in the request>."""
        parse_count(str(count))
        return cls.of(Count(count).devices(count))


def container_response(devices: Sequence[Device]) -> wire.ContainerAllocateResponse:
    """What several of the devices have in common, such as a control node, is given once."""
    devices = [
        replace(each, nodes=(), cdi_names=(*each.cdi_names, each.nodes_by_cdi))
        if each.nodes_by_cdi and each is unmoved
        else each
        for each, unmoved in zip(kept_apart(devices), devices, strict=True)
    ]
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
