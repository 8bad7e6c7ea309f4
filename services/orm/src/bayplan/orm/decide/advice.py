"""Works out what would make a refused pod fit. That can take seconds, so it is done in a thread."""

import asyncio
from dataclasses import replace

from msgspec import structs

from bayplan.orm.decide.locality import Locator
from bayplan.orm.decide.planning import PlacementRequest, plan
from bayplan.orm.state.node_state import NodeState
from bayplan.placement import Decision


class Adviser:
    """Advises one pod at a time. Any other gets its advice when kubelet tries it again."""

    def __init__(self, state: NodeState, locator: Locator | None) -> None:
        self._state = state
        self._locator = locator
        self._work: asyncio.Task[tuple[str, ...]] | None = None

    async def advise(
        self, request: PlacementRequest, refusal: Decision, deadline: float
    ) -> tuple[str, ...]:
        """The advice, if it is ready by the deadline. It reaches the pod's record in any case."""
        if request.by_claim or not refusal.containers or (self._work and not self._work.done()):
            return ()
        work = self._work = asyncio.create_task(self._find(request, refusal))
        await asyncio.wait([work], timeout=max(deadline - asyncio.get_running_loop().time(), 0))
        return work.result() if work.done() else ()

    async def _find(self, request: PlacementRequest, refusal: Decision) -> tuple[str, ...]:
        state, uid = self._state, request.pod.node_uid
        resources = {d.resource for devices in request.devices.values() for d in devices if d.id}
        spare = await self._locator.spare(resources) if self._locator and resources else []
        fits = (await asyncio.to_thread(plan, state, request, state.others(uid), spare)).would_fit
        record = state.records.get(uid)
        if record and not record.decision.admitted and record.decision.reason == refusal.reason:
            state.commit(structs.replace(record, decision=replace(record.decision, would_fit=fits)))
        return fits
