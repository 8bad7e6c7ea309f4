"""`nvml`: NVIDIA GPUs, described by NVML and given to containers through NVIDIA's CDI spec."""

import asyncio
import ctypes
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.flags import Interval
from bayplan.hardware.cdi import SpecDevice, parse_kind, read_devices
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.nvml_library import (
    NvmlNotInstalledError,
    NvmlUnavailableError,
    memory_attributes,
    nvml_session,
)
from bayplan.hardware.source import NotKnownYetError, Surroundings
from bayplan.hardware.sources.cdi_health import why_libraries_are_stale, why_stale
from bayplan.hardware.sources.fields import AbsolutePath
from bayplan.hardware.sources.sysfs import PCI_DEVICES, locality
from bayplan.hardware.sources.xids import XidLog

APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
RETRY_SECONDS = 5.0
_WAIT_MILLISECONDS = 1000


@dataclass(frozen=True)
class _Events:
    """What NVML's event stream has said."""

    xids: Mapping[str, int] = field(default_factory=dict)
    """The last critical Xid of each GPU that has had one, by UUID."""
    broken: str = ""
    """Why the stream has ended. Until it is back, a GPU could fail unseen."""


@dataclass(frozen=True, kw_only=True)
class Nvml:
    """Finds NVIDIA GPUs through NVML, and watches them for critical Xids."""

    kind: Annotated[str, parse_kind] = "nvidia.com/gpu"
    """The kind in NVIDIA's CDI spec."""
    library: AbsolutePath = ""
    """Where this process finds libnvidia-ml.so.1, if the loader does not."""
    ignored_xids: tuple[int, ...] = APPLICATION_XIDS
    """Xids that are the workload's fault, not the GPU's."""
    recover_after: Interval | None = None
    """How long a GPU stays unhealthy after an Xid. Unset: until the node reboots."""

    def scan(self, host: Host) -> Iterator[Device]:
        events = host.news
        if not isinstance(events, _Events):
            events = _Events(self._standing(XidLog(host.state_dir)))
        with self._started() as nvml:
            specs = read_devices(host, self.kind)
            if not (count := nvml.nvmlDeviceGetCount()):
                host.note("NVML finds no GPU")
            for index in range(count):
                try:
                    if _is_sliced(nvml, index):
                        host.note(f"GPU {index} is in MIG mode; offer its slices with `cdi`")
                    else:
                        yield self._device(nvml, index, host, specs, events)
                except nvml.NVMLError as error:
                    host.note(f"GPU {index} does not answer: {error}")

    async def watch(self, surroundings: Surroundings) -> AsyncIterator[_Events]:
        history = XidLog(surroundings.state_dir)
        yield (said := _Events(await asyncio.to_thread(self._standing, history)))
        while True:
            xids = self._xids(history)
            try:
                while True:
                    # Cancelling must not close the generator while its thread is still in it.
                    waiting = in_own_thread(xids.__next__)
                    await asyncio.wait([waiting])
                    if (news := _Events(waiting.result())) != said:
                        yield (said := news)
            except Exception as error:
                if (news := _Events(said.xids, describe(error))) != said:
                    yield (said := news)
            finally:
                if (await asyncio.wait([waiting], timeout=RETRY_SECONDS))[0]:
                    xids.close()
            await asyncio.sleep(RETRY_SECONDS)

    def _standing(self, history: XidLog) -> dict[str, int]:
        return history.current(self.recover_after, self.ignored_xids)

    def _xids(self, history: XidLog) -> Generator[dict[str, int], None, None]:
        """Yields the Xids that stand, at least every second. It ends only when NVML fails."""
        with self._started() as nvml:
            events = nvml.nvmlEventSetCreate()
            try:
                uuids = {}
                for index in range(nvml.nvmlDeviceGetCount()):
                    # An old GPU has no events, and the scan leaves out one that is lost.
                    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_GpuIsLost):
                        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                        uuids[_address_of(gpu)] = nvml.nvmlDeviceGetUUID(gpu)
                        nvml.nvmlDeviceRegisterEvents(
                            gpu, nvml.nvmlEventTypeXidCriticalError, events
                        )
                while True:
                    try:
                        event = nvml.nvmlEventSetWait(events, _WAIT_MILLISECONDS)
                    except nvml.NVMLError_Timeout:
                        yield self._standing(history)
                        continue
                    # An event from no known GPU may concern any of them.
                    uuid = uuids.get(_address_of(event.device))
                    if event.eventData not in self.ignored_xids:
                        for each in [uuid] if uuid else uuids.values():
                            history.add(each, event.eventData)
                    yield self._standing(history)
            finally:
                nvml.nvmlEventSetFree(events)

    @contextmanager
    def _started(self) -> Iterator[Any]:
        try:
            with nvml_session(self.library) as nvml:
                yield nvml
        except NvmlNotInstalledError:
            raise
        except NvmlUnavailableError as error:
            raise NotKnownYetError(str(error)) from None

    def _device(
        self, nvml: Any, index: int, host: Host, specs: list[SpecDevice], events: _Events
    ) -> Device:
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, minor = nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetMinorNumber(gpu)
        domain, _, rest = nvml.nvmlDeviceGetPciInfo(gpu).busId.lower().partition(":")
        address, node = f"{int(domain, 16):04x}:{rest}", f"/dev/nvidia{minor}"
        numa_node, where = locality(host, f"{PCI_DEVICES}/{address}")
        # An index in an old spec may mean another GPU by now, so it counts only by its node.
        names = [each for each in specs if each.name == uuid] or [
            each for each in specs if each.name.isdecimal() and node in each.node_paths
        ]
        attributes = {
            "type": "gpu",
            "uuid": uuid,
            "minor": minor,
            "model": nvml.nvmlDeviceGetName(gpu),
            "driverVersion": nvml.nvmlSystemGetDriverVersion(),
            **where,
            "pciBusID": address,
            **memory_attributes(nvml, gpu),
        }
        faults = [
            f"Xid {events.xids[uuid]}" if uuid in events.xids else "",
            _memory_fault(nvml, gpu),
            names[0].fault or why_stale(host, names[0])
            if names
            else f"no CDI spec of {self.kind} has it; run nvidia-ctk cdi generate",
        ]
        device = Device(
            id=uuid,
            cdi_names=tuple(each.qualified_name for each in names[:1]),
            attributes=attributes,
            numa_node=numa_node,
            fault="; ".join(filter(None, faults)),
            hardware=frozenset([f"pci:{address}", node]),
        )
        if device.fault:
            return device
        unwatched = events.broken and f"NVML's events cannot be read: {events.broken}"
        fault = why_libraries_are_stale(host, names[0]) or unwatched
        return device.with_fault(fault, still_works=bool(fault))


def _address_of(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _is_sliced(nvml: Any, index: int) -> bool:
    with suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceGetMigMode(nvml.nvmlDeviceGetHandleByIndex(index))[0])
    return False


def _memory_fault(nvml: Any, gpu: Any) -> str:
    with suppress(nvml.NVMLError):
        *_, pending, failed = nvml.nvmlDeviceGetRemappedRows(gpu)
        if failed or pending:
            return "remapping bad memory failed" if failed else "bad memory awaits a reset"
    return ""
