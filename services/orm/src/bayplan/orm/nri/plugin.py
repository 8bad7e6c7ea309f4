"""The ORM as an NRI plugin.

It never updates a container other than the one that it is asked about: see `cgroups`.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import structlog
from google.protobuf.message import Message

from bayplan.common.aio.retry import backoff, is_worth_logging
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.errors import describe
from bayplan.orm.metrics import HANDLER_FAILURES, HANDLER_SECONDS
from bayplan.orm.nri.connection import CallError, converse
from bayplan.orm.nri.framing import ProtocolError
from bayplan.orm.nri.messages import (
    annotations_for,
    instance_of,
    lifted_guard,
    resources_for,
    sandbox_of,
)
from bayplan.orm.state.records import Confinement, PlacementRefusedError
from bayplan.orm.state.workloads import Instance, Sandbox, Workloads
from bayplan.wire import nri_pb2 as nri

NAME = "bayplan-orm"
INDEX = "99"
"""Last, so as to see whether an earlier plugin has set a cpuset. Two would fail the container."""
MAX_SYNCHRONIZED = 100_000
log = structlog.get_logger()

_METHOD_OF = {
    nri.RUN_POD_SANDBOX: "RunPodSandbox",
    nri.STOP_POD_SANDBOX: "StopPodSandbox",
    nri.REMOVE_POD_SANDBOX: "RemovePodSandbox",
    nri.CREATE_CONTAINER: "CreateContainer",
    nri.START_CONTAINER: "StartContainer",
    nri.UPDATE_CONTAINER: "UpdateContainer",
    nri.POST_UPDATE_CONTAINER: "PostUpdateContainer",
    nri.STOP_CONTAINER: "StopContainer",
    nri.REMOVE_CONTAINER: "RemoveContainer",
}


class Host(Protocol):
    """What the plugin needs of the manager."""

    async def admit(self, instance: Instance) -> Confinement: ...
    async def enforce(self, pod_uid: str) -> None: ...
    def notice(self, pod_uid: str) -> None: ...


class NriPlugin:
    def __init__(self, socket: Path, workloads: Workloads, host: Host, *, budget: float) -> None:
        self._socket = socket
        self._workloads = workloads
        self._host = host
        self._budget = budget
        self._sandboxes: list[Sandbox] = []
        self._instances: list[tuple[str, Instance]] = []

    async def run(self) -> None:
        """Stay connected, through restarts of the runtime and its dropping a late plugin."""
        failures = 0
        with SocketWatcher() as sockets:
            while True:
                socket = await sockets.present(self._socket)
                try:
                    await converse(self._socket, self._answer, name=NAME, index=INDEX)
                    trouble = "the runtime hung up"
                except (OSError, ProtocolError) as error:
                    trouble = describe(error)
                finally:
                    failures = 1 if self._workloads.runtime_connected.value else failures + 1
                    self._workloads.runtime_connected.set(False)
                    self._sandboxes, self._instances = [], []
                if is_worth_logging(failures):
                    log.warning("not connected to the runtime", error=trouble)
                with suppress(TimeoutError):
                    async with asyncio.timeout(backoff(failures, longest=1)):
                        await sockets.changed(self._socket, socket)

    async def _answer(self, method: str, request: Any) -> Message:
        if method == "StateChange":
            method = _METHOD_OF.get(request.event, method)
        with HANDLER_SECONDS.labels(method).time():
            try:
                async with asyncio.timeout(self._budget):
                    return await self._handle(method, request) or nri.Empty()
            except PlacementRefusedError as refusal:
                raise CallError(f"bayplan: {refusal}") from None
            except ProtocolError:
                raise
            except Exception:
                log.exception("the runtime goes on unaided", method=method)
                HANDLER_FAILURES.labels(method).inc()
                if method == "CreateContainer" and (new := self._instance(request)).guarded:
                    # Its guard would fail its start. Kubelet retries a creation in any pod.
                    self._workloads.forget_instance(new)
                    raise CallError("bayplan: the ORM could not pin this container") from None
                # The ORM's own trouble stops no other container. The reconciler places it later.
                return nri.Empty()

    async def _handle(self, method: str, request: Any) -> Message | None:
        match method:
            case "Configure":
                log.info("connected", runtime=f"{request.runtime_name} {request.runtime_version}")
                return nri.ConfigureResponse(events=sum(1 << (e - 1) for e in _METHOD_OF))
            case "Synchronize":
                return self._synchronize(request)
            case "RunPodSandbox":
                self._workloads.note_sandbox(sandbox_of(request.pod))
                await self._host.enforce(request.pod.uid)
            case "StopPodSandbox":
                self._host.notice(request.pod.uid)
            case "RemovePodSandbox":
                self._workloads.forget_sandbox(sandbox_of(request.pod))
                self._host.notice(request.pod.uid)
            case "CreateContainer":
                return await self._create(request)
            case "UpdateContainer":
                return await self._update(request)
            case "StartContainer" | "PostUpdateContainer":
                # The cgroup exists by now, and the shared pool may have changed since creation.
                self._workloads.note_instance(self._instance(request))
                await self._host.enforce(request.pod.uid)
            case "StopContainer":
                self._workloads.note_instance(replace(self._instance(request), running=False))
                self._host.notice(request.pod.uid)
            case "RemoveContainer":
                self._workloads.forget_instance(instance_of(request.container, request.pod.uid))
        return None

    def _synchronize(self, chunk: nri.SynchronizeRequest) -> nri.SynchronizeResponse:
        self._sandboxes += map(sandbox_of, chunk.pods)
        self._instances += ((c.pod_sandbox_id, instance_of(c, "")) for c in chunk.containers)
        if len(self._sandboxes) + len(self._instances) > MAX_SYNCHRONIZED:
            raise ProtocolError(f"the runtime lists over {MAX_SYNCHRONIZED} pods and containers")
        if not chunk.more:
            uids = {sandbox.id: sandbox.pod.node_uid for sandbox in self._sandboxes}
            instances = [replace(i, pod_uid=uids[id_]) for id_, i in self._instances if id_ in uids]
            self._workloads.synchronize(self._sandboxes, instances)
            self._sandboxes, self._instances = [], []
        return nri.SynchronizeResponse(more=chunk.more)

    async def _create(self, request: nri.CreateContainerRequest) -> nri.CreateContainerResponse:
        self._workloads.note_sandbox(sandbox_of(request.pod))
        instance = self._instance(request)
        confinement = await self._host.admit(instance)
        reply = nri.CreateContainerResponse()
        if instance.guarded:
            reply.adjust.mounts.append(lifted_guard())
        if confinement:
            reply.adjust.annotations.update(annotations_for(request.container, NAME))
            reply.adjust.linux.resources.CopyFrom(resources_for(confinement))
        return reply

    async def _update(self, request: nri.UpdateContainerRequest) -> nri.UpdateContainerResponse:
        resized = self._instance(request, request.linux_resources)
        confinement = await self._host.admit(resized)
        reply = nri.UpdateContainerResponse()
        # Unless told the current cpuset, the runtime would put back the one from creation.
        # Where it has none, giving it one would later look like another plugin's doing.
        if confinement and resized.has_cpuset:
            update = reply.update.add(container_id=resized.id)
            # Kubelet reads the new CPU limit back from the runtime's quota, for the pod's status.
            # So that is left as it is, and the cgroup's is lifted after the update.
            update.linux.resources.CopyFrom(resources_for(replace(confinement, exclusive=False)))
        return reply

    def _instance(self, request: Any, resources: nri.LinuxResources | None = None) -> Instance:
        return instance_of(request.container, request.pod.uid, resources=resources)
