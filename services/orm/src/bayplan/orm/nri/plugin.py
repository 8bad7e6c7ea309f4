"""The ORM as an NRI plugin.

It never updates a container other than the one that it is asked about: see `cgroups`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from bayplan.node.containers.cgroups import Cgroups
from bayplan.node.nri import CallError, Plugin
from bayplan.node.nri.liveness import own_pid
from bayplan.orm.engine import Engine
from bayplan.orm.metrics import HANDLER_FAILURES, HANDLER_SECONDS
from bayplan.orm.nri.messages import (
    READ_ANNOTATIONS,
    annotations_for,
    instance_of,
    lifted_guard,
    resources_for,
    sandbox_of,
)
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import Confinement, PlacementRefusedError
from bayplan.orm.state.workloads import Instance
from bayplan.wire import nri_pb2 as nri

NAME = "bayplan-orm"
INDEX = "98"
"""Last but for its sentinel, to see if another has set a cpuset. Two would fail the container."""


class NriPlugin(Plugin):
    """Tells `Workloads` what the runtime does, and gives each container the engine's cpuset."""

    annotations = READ_ANNOTATIONS

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(
            settings.runtime_socket, name=NAME, index=INDEX, budget=settings.handler_budget
        )
        self._cgroups = Cgroups(settings.cgroups)
        self.connected = engine.workloads.runtime_connected
        self._workloads = engine.workloads
        self._engine = engine

    async def answer(self, method: str, request: Any) -> Message:
        with HANDLER_SECONDS.labels(method).time():
            return await super().answer(method, request)

    def call_failed(self, method: str, request: Any) -> None:
        """Has kubelet try again later to create a container that must not start unplaced."""
        HANDLER_FAILURES.labels(method).inc()
        if method == "CreateContainer":
            new = instance_of(request.container, request.pod.uid)
            # A guard would fail the start, whereas kubelet retries a creation in any pod.
            self._workloads.forget_instance(new)
            if new.guarded or self._engine.must_wait(new):
                raise CallError("bayplan: the ORM could not pin this container")
            self._workloads.note_instance(new)

    async def synchronize(
        self, pods: Sequence[nri.PodSandbox], containers: Sequence[nri.Container]
    ) -> None:
        self._workloads.own_pid = own_pid(containers, self._cgroups)
        sandboxes = [sandbox_of(pod) for pod in pods]
        uids = {sandbox.id: sandbox.pod.node_uid for sandbox in sandboxes}
        known = (each for each in containers if each.pod_sandbox_id in uids)
        self._workloads.synchronize(
            sandboxes, [instance_of(each, uids[each.pod_sandbox_id]) for each in known]
        )

    async def run_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        self._workloads.note_sandbox(sandbox_of(pod))
        await self._engine.enforce(pod.uid)

    async def stop_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        self._engine.notice(pod.uid)

    async def remove_pod_sandbox(self, pod: nri.PodSandbox) -> None:
        self._workloads.forget_sandbox(sandbox_of(pod))
        self._engine.notice(pod.uid)

    async def create_container(
        self, pod: nri.PodSandbox, container: nri.Container
    ) -> nri.ContainerAdjustment:
        self._workloads.note_sandbox(sandbox_of(pod))
        instance = instance_of(container, pod.uid)
        if instance.guarded:
            self._workloads.guard_used.touch()
        confinement = await self._admit(instance)
        adjustment = nri.ContainerAdjustment()
        if instance.guarded:
            adjustment.mounts.append(lifted_guard())
        if confinement:
            adjustment.annotations.update(annotations_for(container, NAME))
            adjustment.linux.resources.CopyFrom(resources_for(confinement))
        return adjustment

    async def start_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        # The cgroup exists by now, and the shared pool may have changed since creation.
        self._workloads.note_instance(instance_of(container, pod.uid))
        await self._engine.enforce(pod.uid)

    async def update_container(
        self, pod: nri.PodSandbox, container: nri.Container, resources: nri.LinuxResources
    ) -> nri.LinuxResources | None:
        resized = instance_of(container, pod.uid, resources=resources)
        confinement = await self._admit(resized)
        # Unless told the current cpuset, the runtime would put back the one from creation.
        # Where it has none, giving it one would later look like another plugin's doing.
        if not (confinement and resized.has_cpuset):
            return None
        # Kubelet reads the new CPU limit back from the runtime's quota, for the pod's status.
        # So that is left as it is, and the cgroup's is lifted after the update.
        return resources_for(replace(confinement, exclusive=False))

    post_update_container = start_container

    async def stop_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        self._workloads.note_instance(replace(instance_of(container, pod.uid), running=False))
        self._engine.notice(pod.uid)

    async def remove_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        self._workloads.forget_instance(instance_of(container, pod.uid))

    async def _admit(self, instance: Instance) -> Confinement:
        try:
            return await self._engine.admit(instance)
        except PlacementRefusedError as refusal:
            raise CallError(f"bayplan: {refusal}") from None
