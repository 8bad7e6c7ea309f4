"""Keeps a sentinel behind the ORM while a failed start would end a pod with a CPU claim."""

import asyncio
from pathlib import Path

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import first_of, wait_at_most
from bayplan.node.nri.sentinel import sentinel_process
from bayplan.orm.claims.guard import NOWHERE
from bayplan.orm.nri.plugin import NAME
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.workloads import Workloads

LINGER_SECONDS = 600.0
"""Spares a series of Jobs its start. It does not stay for good, since it costs 26 MiB."""
START_SECONDS = 5.0


class SentinelKeeper:
    """Runs the sentinel while a claim's pod has yet to run a container that never restarts."""

    def __init__(self, socket: Path, state: NodeState, workloads: Workloads) -> None:
        self._socket = socket
        self._state = state
        self._workloads = workloads
        self._needed = Latest(False)
        self._connected = Latest(False)

    async def until_connected(self) -> None:
        """Waits for the sentinel if a pod needs it. One that is slow to come holds nobody up."""
        if self._is_needed():
            await wait_at_most(START_SECONDS, self._connected.until(bool))

    async def run(self) -> None:
        await first_of(self._follow_need(), self._keep())

    async def _follow_need(self) -> None:
        async for _ in changes_of(self._state.changes, self._workloads.pods):
            self._needed.set(self._is_needed())

    async def _keep(self) -> None:
        while await self._needed.until(bool):
            async with sentinel_process(self._socket, behind=NAME, source=NOWHERE) as output:
                try:
                    await first_of(self._listen(output), self._until_idle())
                finally:
                    self._connected.set(False)

    async def _listen(self, output: asyncio.StreamReader) -> None:
        async for _ in output:
            self._connected.set(True)
        raise ChildProcessError("the sentinel has ended")

    async def _until_idle(self) -> None:
        needed = self._needed
        while await needed.changed(needed.version, within=LINGER_SECONDS) or needed.value:
            pass

    def _is_needed(self) -> bool:
        for uid, record in self._state.records.items():
            if record.by_claim and (pod := self._workloads.spec(uid)):
                ran = {each.name for each in pod.status.all_container_statuses if each.container_id}
                waiting = (each for each in pod.all_containers if each.name not in ran)
                if "Never" in {each.restart_policy or pod.spec.restart_policy for each in waiting}:
                    return True
        return False
