"""A rig's driver as a process of its own, to be measured, killed or given a bad disk."""

from contextlib import asynccontextmanager

from bayplan.common.files import is_served
from bayplan.common.rpc.channel import unix_channel
from testkit.dra import Instance
from testkit.processes import running, service_command
from testkit.waiting import eventually


@asynccontextmanager
async def driver_process(rig, *arguments, wrapper=()):
    """An Instance with `process` added. Leaving the block kills it. `wrapper` must exec."""
    command = [*wrapper, *service_command("dra-driver"), *rig.arguments(), *arguments]
    log, sockets = rig.folder / "driver.log", rig.sockets()
    with running(command, log=log) as process:
        await eventually(lambda: process.poll() or is_served(sockets.endpoint), within=120)
        assert process.poll() is None, log.read_text()[-3000:]
        async with unix_channel(sockets.endpoint) as channel:
            instance = Instance(sockets, channel)
            instance.process = process
            yield instance
