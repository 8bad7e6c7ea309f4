"""Kubelet's checkpoint of device-plugin allocations: the one record that has pods' UIDs."""

from pathlib import Path

import msgspec

MAX_BYTES = 64 << 20


class CheckpointedIds(msgspec.Struct, frozen=True):
    """The ids of one resource that kubelet has recorded for one container."""

    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    _by_node: dict[int, list[str] | None] | None = msgspec.field(name="DeviceIDs", default=None)
    _response: str | None = msgspec.field(name="AllocResp", default=None)

    @property
    def numa_nodes(self) -> list[tuple[str, int]]:
        """Each id with each of its NUMA nodes; -1 stands for none."""
        return [(id_, node) for node, ids in (self._by_node or {}).items() for id_ in ids or ()]

    @property
    def ids(self) -> frozenset[str]:
        return frozenset(id_ for id_, _ in self.numa_nodes)

    @property
    def response(self) -> str:
        """Allocate's answer, in base64. Kubelet gives it again at each restart of the container."""
        return self._response or ""


class _Data(msgspec.Struct):
    PodDeviceEntries: list[CheckpointedIds] | None = None


class _File(msgspec.Struct):
    Data: _Data


def read_allocations(path: Path) -> list[CheckpointedIds]:
    """Includes pods that have ended, as kubelet prunes lazily. Raises OSError or ValueError."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
        return msgspec.json.decode(path.read_bytes(), type=_File).Data.PodDeviceEntries or []
    except FileNotFoundError:
        return []
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
