"""Runs a resource's health probe on its devices."""

import asyncio
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from subprocess import DEVNULL

from bayplan.hardware.device import Device, container_env, fill
from bayplan.hardware.inventory.resource import Probe

AT_ONCE = 8


async def probe_devices(probe: Probe, devices: Iterable[Device]) -> dict[str, str]:
    """Each device's fault, by id; empty where it passed."""
    waiting = iter(devices)
    faults: dict[str, str] = {}

    async def work() -> None:
        for device in waiting:
            faults[device.id] = await _run(probe, device)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return faults


async def _run(probe: Probe, device: Device) -> str:
    """The fault leaves the node in reports, so it quotes neither the command nor its output."""
    try:
        process = await asyncio.create_subprocess_exec(
            *(fill(argument, device) for argument in probe.command),
            env={**os.environ, **container_env([device]), "BAYPLAN_DEVICE_ID": device.id},
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return f"the probe could not start: {error.strerror}"
    try:
        async with asyncio.timeout(probe.timeout):
            status = await process.wait()
    except TimeoutError:
        return f"the probe took longer than {probe.timeout:g} s"
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # One that is stuck in a driver cannot die yet, and is not waited for.
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)
    return f"the probe exited with status {status}" if status else ""
