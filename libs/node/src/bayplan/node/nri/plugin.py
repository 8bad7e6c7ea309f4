"""The base class of NRI plugins."""

import asyncio
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import structlog
from google.protobuf.message import Message

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import backoff, is_worth_logging
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import wait_at_most
from bayplan.common.errors import describe
from bayplan.node.nri.connection import CallError, converse
from bayplan.node.nri.framing import ProtocolError
from bayplan.node.nri.oversized import slim
from bayplan.wire import nri_pb2 as nri

MAX_SYNCHRONIZED = 100_000
log = structlog.get_logger()

# Each of NRI's methods, with its event and the method of `Plugin` that handles it.
_CALLS = {
    "RunPodSandbox": (nri.RUN_POD_SANDBOX, "run_pod_sandbox"),
    "StopPodSandbox": (nri.STOP_POD_SANDBOX, "stop_pod_sandbox"),
    "RemovePodSandbox": (nri.REMOVE_POD_SANDBOX, "remove_pod_sandbox"),
    "CreateContainer": (nri.CREATE_CONTAINER, "create_container"),
    "StartContainer": (nri.START_CONTAINER, "start_container"),
    "UpdateContainer": (nri.UPDATE_CONTAINER, "update_container"),
    "PostUpdateContainer": (nri.POST_UPDATE_CONTAINER, "post_update_container"),
    "StopContainer": (nri.STOP_CONTAINER, "stop_container"),
    "RemoveContainer": (nri.REMOVE_CONTAINER, "remove_container"),
}
_METHOD_OF = {event: method for method, (event, _) in _CALLS.items()}


class Plugin:
    """Stays connected to the runtime, and is sent the calls whose methods a subclass overrides.

    A method that raises `CallError` fails the runtime's operation. After any other error, or after
    `budget` seconds, the operation goes on unless `call_failed` raises.
    """

    annotations: Collection[str] = ()
    """Those that the plugin reads. Others are dropped from a large call, and so are labels."""

    def __init__(self, socket: Path, *, name: str, index: str, budget: float) -> None:
        """`index` is two digits, and gives this plugin's turn among the runtime's others."""
        self.connected = Latest(False)
        """True from the end of `synchronize` until the connection is lost."""
        self._socket = socket
        self._name = name
        self._index = index
        self._budget = budget
        self._listed = nri.SynchronizeRequest()

    async def synchronize(
        self, pods: Sequence[nri.PodSandbox], containers: Sequence[nri.Container]
    ) -> None:
        """Gives all that the runtime has, stopped or not, at the start of each connection."""

    async def run_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        """The pod's namespaces exist, and none of its containers does."""

    async def stop_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        """The pod's containers have stopped. Its network namespace still exists."""

    async def remove_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        """The runtime forgets the sandbox. The pod may have another."""

    async def create_container(
        self, pod: nri.PodSandbox, container: nri.Container
    ) -> nri.ContainerAdjustment | None:
        """May change or refuse the container. Kubelet retries a refused creation in any pod."""

    async def start_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        """The container has its cgroup and pid, and its program has yet to run.

        A refusal here counts as a run of the container, and so fails a pod that never restarts.
        """

    async def update_container(
        self, pod: nri.PodSandbox, container: nri.Container, resources: nri.LinuxResources
    ) -> nri.LinuxResources | None:
        """The container is about to be resized to `resources`. May add to them, or refuse."""

    async def post_update_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        """The runtime has rewritten the container's cgroup."""

    async def stop_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        """The container has stopped, or is about to be stopped."""

    async def remove_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        """The runtime forgets the container."""

    def call_failed(self, method: str, request: Any) -> None:
        """A call ran out of time or raised an unexpected error. Raise `CallError` to refuse it."""

    async def run(self) -> None:
        """Stay connected, through restarts of the runtime and its dropping a late plugin."""
        failures = 0
        with SocketWatcher() as sockets:
            while True:
                socket = await sockets.present(self._socket)
                try:
                    await converse(
                        self._socket,
                        self._answer,
                        name=self._name,
                        index=self._index,
                        annotations=self.annotations,
                    )
                    trouble = "the runtime hung up"
                except (OSError, ProtocolError) as error:
                    trouble = describe(error)
                finally:
                    failures = 1 if self.connected.value else failures + 1
                    self.connected.set(False)
                    self._listed = nri.SynchronizeRequest()
                if is_worth_logging(failures):
                    log.warning("not connected to the runtime", error=trouble)
                pause = backoff(failures, longest=1)
                await wait_at_most(pause, sockets.changed(self._socket, socket))

    async def _answer(self, method: str, request: Any) -> Message:
        if method == "StateChange":
            method = _METHOD_OF.get(request.event, method)
        return await self.answer(method, request)

    async def answer(self, method: str, request: Any) -> Message:
        """Handles one call, by NRI's name for it. Wrap this to time every call."""
        try:
            async with asyncio.timeout(self._budget):
                return await self._dispatch(method, request) or nri.Empty()
        except (CallError, ProtocolError):
            raise
        except Exception as error:
            log.exception("a call of the runtime's failed", method=method)
            self.call_failed(method, request)
            if method == "Synchronize":
                raise ProtocolError(f"Synchronize failed: {describe(error)}") from None
            return nri.Empty()

    async def _dispatch(self, method: str, request: Any) -> Message | None:
        match method:
            case "Configure":
                log.info("connected", runtime=f"{request.runtime_name} {request.runtime_version}")
                events = (
                    event
                    for event, handler in _CALLS.values()
                    if getattr(type(self), handler) is not getattr(Plugin, handler)
                )
                return nri.ConfigureResponse(events=sum(1 << (event - 1) for event in events))
            case "Synchronize":
                await self._collect(request)
                return nri.SynchronizeResponse(more=request.more)
            case "CreateContainer":
                adjustment = await self.create_container(request.pod, request.container)
                return nri.CreateContainerResponse(adjust=adjustment)
            case "UpdateContainer":
                pod, container = request.pod, request.container
                reply = nri.UpdateContainerResponse()
                if added := await self.update_container(pod, container, request.linux_resources):
                    reply.update.add(container_id=container.id).linux.resources.CopyFrom(added)
                return reply
            case "RunPodSandbox" | "StopPodSandbox" | "RemovePodSandbox":
                await getattr(self, _CALLS[method][1])(request.pod)
            case _ if method in _CALLS:
                await getattr(self, _CALLS[method][1])(request.pod, request.container)
        return None

    async def _collect(self, chunk: nri.SynchronizeRequest) -> None:
        """A long list comes in chunks, which are slimmed so that their sum stays small."""
        listed = self._listed
        if chunk.more:
            for pod in chunk.pods:
                slim(pod, self.annotations)
            for container in chunk.containers:
                slim(container, self.annotations)
        listed.MergeFrom(chunk)
        if len(listed.pods) + len(listed.containers) > MAX_SYNCHRONIZED:
            raise ProtocolError(f"the runtime lists over {MAX_SYNCHRONIZED} pods and containers")
        if not chunk.more:
            self._listed = nri.SynchronizeRequest()
            await self.synchronize(listed.pods, listed.containers)
            self.connected.set(True)
