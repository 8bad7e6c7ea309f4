"""Hears of pods' network namespaces from the runtime, and has each one given its interfaces."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra_driver.steps.network.attachments import (
    IN_CONTAINER,
    READ_ONLY,
    Attachment,
    Attachments,
)
from bayplan.node.claims import claim_names
from bayplan.node.nri import CallError, Plugin, network_namespace
from bayplan.node.pods import NodePods
from bayplan.wire import nri_pb2 as nri

log = structlog.get_logger()
BUDGET_SECONDS = 1.5
RETRY_SECONDS = 5.0


class Sandboxes(Plugin):
    """The NRI plugin that moves interfaces as a sandbox starts, and catches up after an absence."""

    def __init__(
        self, socket: Path, attachments: Attachments, pods: NodePods, events: EventRecorder
    ) -> None:
        super().__init__(socket, name="bayplan-network", index="40", budget=BUDGET_SECONDS)
        self._attachments = attachments
        self._pods = pods
        self._events = events
        self._running: dict[str, nri.PodSandbox] = {}
        """By id: the sandboxes that have a network namespace of their own."""
        self._tasks = Supervisor()
        self.refusals: Latest[Mapping[Ref, str]] = Latest({})
        """By pod: why it cannot have an interface."""

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.start("network-catch-up", self._catch_up)
            await super().run()

    async def synchronize(
        self, pods: Sequence[nri.PodSandbox], containers: Sequence[nri.Container]
    ) -> None:
        self._running = {pod.id: _bare(pod) for pod in pods if network_namespace(pod)}
        self.refusals.set({})

    async def run_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        """Only begins the move. The kernel makes it while kubelet gets a container ready."""
        if network_namespace(pod):
            self._running[pod.id] = _bare(pod)
        if claimed := self._claimed_by(pod, self._attachments.all()):
            for each in claimed:
                self._attachments.expect(each.tag)
            moving = self._tasks.start("network-move", self._attach_or_warn, pod, claimed)
            if len(claimed) > 1:  # Several cards may need this call's time as well as the next's.
                await asyncio.shield(moving)

    async def create_container(
        self, pod: nri.PodSandbox, container: nri.Container
    ) -> nri.ContainerAdjustment | None:
        every = self._attachments.all()
        await self._attach(pod, self._claimed_by(pod, every))
        # The pod may be so new that the API server has yet to tell which claims it names.
        given = {device.path for device in container.linux.devices}
        waivers = []
        for each in (each for each in every if f"{IN_CONTAINER}/{each.tag}" in given):
            if not self._attachments.is_ready_in(each.tag, network_namespace(pod)):
                raise CallError(f"{each.host.name} is not in this pod yet")
            path, source = self._attachments.waiver(each.tag)
            waivers.append(nri.Mount(destination=path, source=source, options=READ_ONLY))
        return nri.ContainerAdjustment(mounts=waivers) if waivers else None

    async def stop_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        self._note_refusal(pod, "")
        # By now the runtime may no longer say which namespace the sandbox had.
        if known := self._running.pop(pod.id, None):
            for each in self._attachments.all():
                self._attachments.close(each.tag, network_namespace(known))

    async def remove_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        await self.stop_pod_sandbox(pod)

    def call_failed(self, method: str, request: Any) -> None:
        """A sandbox may start while a slow card is on its way, but no container may."""
        if method == "CreateContainer" and self._claimed_by(request.pod, self._attachments.all()):
            raise CallError("its network interfaces are still being moved")

    async def _catch_up(self) -> None:
        """Serves each sandbox that lacks an interface, as after an absence or a refusal."""
        async for connected in self.connected.watch(repeat_after=RETRY_SECONDS):
            every = self._attachments.all() if connected else []
            for pod in list(reversed(self._running.values())) if every else ():  # Newest first.
                sandbox = network_namespace(pod)
                missing = [
                    each
                    for each in self._claimed_by(pod, every)
                    if not self._attachments.is_ready_in(each.tag, sandbox)
                ]
                if missing and pod.id in self._running and self._attachments.exists(sandbox):
                    await self._attach_or_warn(pod, missing)

    async def _attach_or_warn(self, pod: nri.PodSandbox, attachments: list[Attachment]) -> None:
        try:
            await self._attach(pod, attachments)
        except CallError as error:
            subject = Subject(name=pod.name, namespace=pod.namespace, uid=pod.uid)
            self._events.record(subject, "InterfaceNotMoved", str(error))

    def _claimed_by(self, sandbox: nri.PodSandbox, every: list[Attachment]) -> list[Attachment]:
        pod = self._pods.get(sandbox.uid) if every else None
        claims = {(sandbox.namespace, name) for name in claim_names(pod)} if pod else ()
        return [each for each in every if each.pod_uid == sandbox.uid or each.claim.key in claims]

    async def _attach(self, pod: nri.PodSandbox, attachments: list[Attachment]) -> None:
        sandbox = network_namespace(pod)
        for each in attachments:
            try:
                self._attachments.expect(each.tag)
                self._check_unclaimed(each, pod)
                await in_own_thread(partial(self._attachments.attach, each.tag, sandbox, pod.uid))
            except (RefusedError, OSError) as error:
                cause = describe(error).removeprefix(f"[Errno {getattr(error, 'errno', '')}] ")
                reason = f"{each.host.name} cannot be moved into the pod: {cause}"
                self._note_refusal(pod, reason)
                raise CallError(reason) from None
        self._note_refusal(pod, "")

    def _check_unclaimed(self, attachment: Attachment, pod: nri.PodSandbox) -> None:
        """A pod keeps its interface between two sandboxes, though another may be waiting for it."""
        uid = self._attachments.holder_of(attachment.tag)
        if uid != pod.uid and (holder := self._pods.get(uid)) and not holder.finished:
            claim, name = attachment.claim, holder.metadata.name
            raise RefusedError(f"another pod that shares claim {claim} has it: {name}")

    def _note_refusal(self, pod: nri.PodSandbox, reason: str) -> None:
        known, ref = self.refusals.value, Ref(pod.namespace, pod.name, pod.uid)
        if reason != known.get(ref, ""):
            self.refusals.set({each: why for each, why in {**known, ref: reason}.items() if why})
            if reason:
                log.warning("an interface was not moved", pod=pod.name, reason=reason)


def _bare(pod: nri.PodSandbox) -> nri.PodSandbox:
    """A copy without labels and annotations, which would keep the whole request in memory."""
    bare = nri.PodSandbox(id=pod.id, name=pod.name, uid=pod.uid, namespace=pod.namespace)
    bare.linux.namespaces.extend(pod.linux.namespaces)
    return bare
