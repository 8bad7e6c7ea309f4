"""A plugin in a process of its own, which refuses the containers that a hung plugin has missed.

The runtime drops a plugin that is late, and creates the container without it. A plugin can have CDI
give its containers a mount that cannot exist, and replace that as it handles each. One that it
missed then fails to start, which ends a pod that never restarts. The sentinel is asked last, and
fails the creation instead, which kubelet retries in any pod.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

from bayplan.common.aio.tasks import first_of
from bayplan.common.logs import configure_logging
from bayplan.node.nri.connection import CallError
from bayplan.node.nri.plugin import Plugin
from bayplan.wire import nri_pb2 as nri

INDEX = "99"
"""The plugin that it stands behind needs a lower one."""


class Sentinel(Plugin):
    """Refuses a container that still has a mount from `source`."""

    def __init__(self, socket: Path, *, behind: str, source: str) -> None:
        super().__init__(socket, name=f"{behind}-sentinel", index=INDEX, budget=1)
        self._behind = behind
        self._source = source

    async def create_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        if self._source in {each.destination: each.source for each in container.mounts}.values():
            raise CallError(f"bayplan: {self._behind} did not answer for this container")


@asynccontextmanager
async def sentinel_process(
    socket: Path, *, behind: str, source: str
) -> AsyncIterator[asyncio.StreamReader]:
    """Runs one until the block is left. Its output gets a line once it is connected."""
    command = sys.executable, "-m", __name__, socket, behind, source
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    assert process.stdout
    try:
        yield process.stdout
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _main(socket: str, behind: str, source: str) -> None:
    configure_logging(f"{behind}-sentinel", "warning")
    sentinel = Sentinel(Path(socket), behind=behind, source=source)

    async def announce() -> None:
        await sentinel.connected.until(bool)
        print("connected", flush=True)
        await asyncio.Event().wait()

    async def until_parent_ends() -> None:
        ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(sys.stdin, ended.set)
        await ended.wait()

    await first_of(sentinel.run(), announce(), until_parent_ends())


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
