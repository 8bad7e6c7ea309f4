"""Runs a resource's health probe on its devices."""

import asyncio
import os
import signal
from asyncio.subprocess import Process
from collections.abc import Callable, Iterable
from contextlib import suppress
from subprocess import DEVNULL

from bayplan.hardware.device import Device, container_env, fill
from bayplan.hardware.inventory.resource import Probe

AT_ONCE = 8


class Prober:
    """A fault is published, so it never quotes the command or its output, which may be secret."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._unkillable: dict[str, Process] = {}

    async def run(self, devices: Iterable[Device], record: Callable[[str, str], None]) -> None:
        """Calls `record(id, fault)` as each run ends. The fault is empty where it passed."""
        waiting = iter(devices)

        async def work() -> None:
            for device in waiting:
                record(device.id, await self._fault(device))

        await asyncio.gather(*(work() for _ in range(AT_ONCE)))

    async def _fault(self, device: Device) -> str:
        too_slow = f"the probe took longer than {self._probe.timeout:g} s"
        self._unkillable = {id_: p for id_, p in self._unkillable.items() if p.returncode is None}
        if device.id in self._unkillable:
            return too_slow
        try:
            process = await _children.start(self._probe, device)
        except OSError as error:
            return f"the probe could not start: {error.strerror}"
        try:
            async with asyncio.timeout(self._probe.timeout):
                status = await process.wait()
        except TimeoutError:
            return too_slow
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                # A process stuck in a driver outlives SIGKILL. Start no second one beside it.
                self._unkillable[device.id] = process
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), 1)
            _children.reap_orphans()
        return f"the probe exited with status {status}" if status else ""


class _Children:
    """In its pod a service is PID 1, and so inherits whatever a probe leaves behind."""

    def __init__(self) -> None:
        self._starting = 0
        self._probes: list[Process] = []

    async def start(self, probe: Probe, device: Device) -> Process:
        self._starting += 1
        try:
            process = await asyncio.create_subprocess_exec(
                *(fill(argument, device) for argument in probe.command),
                env={**os.environ, **container_env([device]), "BAYPLAN_DEVICE_ID": device.id},
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=DEVNULL,
                start_new_session=True,
            )
        finally:
            self._starting -= 1
        self._probes = [*(each for each in self._probes if each.returncode is None), process]
        return process

    def reap_orphans(self) -> None:
        """Waits for the zombies that probes left, but for none that other code will wait for."""
        if os.getpid() != 1 or self._starting:
            return
        awaited = {each.pid for each in self._probes if each.returncode is None}
        with suppress(ChildProcessError, ProcessLookupError):
            while zombie := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # Each probe has its own session, so a child in ours was started by a source.
                if zombie.si_pid in awaited or os.getsid(zombie.si_pid) == os.getsid(0):
                    return
                os.waitpid(zombie.si_pid, os.WNOHANG)


_children = _Children()
