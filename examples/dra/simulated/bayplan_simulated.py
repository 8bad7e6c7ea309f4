"""Sources of simulated hardware. Nothing here computes anything."""

import asyncio
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from bayplan.hardware.device import Device
from bayplan.hardware.host import Host

AVAILABLE_GPUS_COUNT = 4


@dataclass(frozen=True)
class SimulatedGpu:
    """The first half are small and on one PCIe root, the rest large and on another."""

    count: int = AVAILABLE_GPUS_COUNT

    def scan(self, host: Host) -> Iterator[Device]:
        for index in range(self.count):
            large = index >= self.count / 2
            model = "Simulated 80G" if large else "Simulated 16G"
            serial = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{host.resource}/{index}')}"
            yield Device(
                id=str(index),
                env={
                    "DEVICE_UUID": serial,
                    "DEVICE_PRODUCT_NAME": model,
                    "DEVICE_VENDOR_NAME": "simulated",
                },
                attributes={
                    "type": "gpu",
                    "simulated": True,
                    "uuid": serial,
                    "model": model,
                    "memoryBytes": (80 if large else 16) << 30,
                    "pcieRoot": "pci0000:80" if large else "pci0000:00",
                },
            )


@dataclass(frozen=True)
class FpgaParameters:
    bitstream: str
    """A name from the operator's list. A pod's author never gives a path."""


@dataclass(frozen=True)
class SimulatedFpga:
    """Each board is a file in `boards`, which holds the name of the image that is loaded."""

    parameters: ClassVar = FpgaParameters

    bitstreams: Mapping[str, str]
    count: int = 1
    boards: str = "/run/simulated-fpga"

    def scan(self, host: Host) -> Iterator[Device]:
        for index in range(self.count):
            yield Device(id=str(index), attributes={"type": "fpga", "simulated": True})

    async def prepare(self, device: Device, parameters: FpgaParameters) -> dict[str, str]:
        if parameters.bitstream not in self.bitstreams:
            raise ValueError(f"choose a bitstream from {', '.join(self.bitstreams)}")
        await asyncio.to_thread(self._load, device, self.bitstreams[parameters.bitstream])
        return {"FPGA_BITSTREAM": parameters.bitstream}

    async def unprepare(self, device: Device) -> None:
        await asyncio.to_thread(self._load, device, "")

    def _load(self, device: Device, image: str) -> None:
        Path(self.boards).mkdir(parents=True, exist_ok=True)
        Path(self.boards, device.id).write_text(image)
