"""Kubelet's checkpoint of device-plugin allocations: the one record that has pods' UIDs."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class CheckpointedIds:
    """The ids of one resource that kubelet has recorded for one container."""

    pod_uid: str
    container: str
    resource: str
    ids: frozenset[str]
    numa_nodes: tuple[tuple[str, int], ...] = field(default=(), compare=False)
    """Each id with each of its NUMA nodes; -1 stands for none."""
    response: str = field(default="", compare=False)
    """Allocate's answer, in base64. Kubelet gives it again at every restart of the container."""


class _PodDeviceEntry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[int, list[str] | None] | None = None
    AllocResp: str | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_PodDeviceEntry] | None = None


class _File(msgspec.Struct):
    Data: _Data


def read_allocations(path: Path) -> list[CheckpointedIds]:
    """Includes pods that have ended, as kubelet prunes lazily. Raises OSError or ValueError."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
        entries = msgspec.json.decode(path.read_bytes(), type=_File).Data.PodDeviceEntries
    except FileNotFoundError:
        return []
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return [
        CheckpointedIds(
            entry.PodUID,
            entry.ContainerName,
            entry.ResourceName,
            frozenset(id_ for ids in (entry.DeviceIDs or {}).values() for id_ in ids or ()),
            tuple((id_, n) for n, ids in (entry.DeviceIDs or {}).items() for id_ in ids or ()),
            entry.AllocResp or "",
        )
        for entry in entries or ()
    ]
