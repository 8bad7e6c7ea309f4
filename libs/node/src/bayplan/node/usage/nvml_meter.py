"""Measures an NVIDIA GPU through NVML, which knows each process's use."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from bayplan.hardware.device import Device
from bayplan.hardware.nvml_library import NvmlUnavailableError, nvml_session
from bayplan.node.containers.cgroups import Container
from bayplan.node.usage.meter import MeterError, Processes
from bayplan.node.usage.processes import has_the_kernels_pids, open_files


@contextmanager
def nvml_card(device: Device) -> Iterator[tuple[Any, Any]]:
    """NVIDIA's bindings and the card's handle. Their errors in the block become MeterError."""
    try:
        with nvml_session() as nvml, _as_meter_error(nvml):
            if uuid := device.attributes.get("uuid"):
                yield nvml, nvml.nvmlDeviceGetHandleByUUID(uuid)
            else:
                yield nvml, nvml.nvmlDeviceGetHandleByPciBusId(device.attributes["pciBusID"])
    except NvmlUnavailableError as error:
        raise MeterError(str(error)) from None


class NvmlMeter:
    """Measures one card. It keeps NVML, and so the card's device node, open until it is closed."""

    def __init__(self, device: Device) -> None:
        self._session = ExitStack()
        self._nvml, self._gpu = self._session.enter_context(nvml_card(device))
        self._since_microseconds = 0

    def memory(self, processes: Processes) -> dict[Container, int]:
        with _as_meter_error(self._nvml):
            listed = [
                *self._nvml.nvmlDeviceGetComputeRunningProcesses(self._gpu),
                *self._nvml.nvmlDeviceGetGraphicsRunningProcesses(self._gpu),
            ]
        if any(each.usedGpuMemory is None for each in listed):
            raise MeterError("NVML does not say how much memory each process has on this card")
        used: Counter[Container] = Counter()
        # A process that both computes and draws is in both lists, each time with all its memory.
        for pid, size in {each.pid: each.usedGpuMemory for each in listed}.items():
            if container := _container_of(pid, processes):
                used[container] += size
        return used

    def busy(self, processes: Processes) -> dict[Container, float] | None:
        since, self._since_microseconds = self._since_microseconds, time.time_ns() // 1000
        if not since:
            return None
        percentages = defaultdict(list)
        # NotFound means that nothing ran.
        with _as_meter_error(self._nvml), suppress(self._nvml.NVMLError_NotFound):
            for sample in self._nvml.nvmlDeviceGetProcessUtilization(self._gpu, since):
                percentages[sample.pid].append(max(sample.smUtil, sample.encUtil, sample.decUtil))
        busy: dict[Container, float] = {}
        for pid, samples in percentages.items():
            if container := _container_of(pid, processes):
                mean = sum(samples) / len(samples) / 100
                busy[container] = min(busy.get(container, 0.0) + mean, 1.0)
        return busy

    def close(self) -> None:
        self._session.close()


def _container_of(pid: int, processes: Processes) -> Container | None:
    """Older drivers give the kernel's own ids, which name other processes in a nested node."""
    if pid in processes and (
        has_the_kernels_pids() or any(open_files(pid, starting="/dev/nvidia"))
    ):
        return processes[pid]
    return None


@contextmanager
def _as_meter_error(nvml: Any) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        raise MeterError(f"NVML says: {error}") from None
