"""What runs on the node. The runtime and the API server each know part, and either may be away."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from bayplan.common.aio.latest import Latest
from bayplan.common.kube.objects import Container, Key, Pod, PodSpec, Resources
from bayplan.common.quantity import parse_quantity
from bayplan.node.pods import PodIndex, Presence

_SYSTEM_NAMESPACES = ("kube-system", "bayplan-system", os.environ.get("POD_NAMESPACE"))
"""The last is the one in which bayplan is installed."""
_SYSTEM_PRIORITY = 2_000_000_000


def is_system(pod: Pod) -> bool:
    """A pod that the node may depend on, which is therefore never refused."""
    return (
        pod.metadata.namespace in _SYSTEM_NAMESPACES
        or (pod.spec.priority or 0) >= _SYSTEM_PRIORITY
        or pod.is_mirror
    )


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """A pod as the runtime knows it. A pod whose sandbox is replaced has two for a while."""

    id: str
    pod: Pod
    """Its metadata and QoS class; the runtime knows no more."""
    cgroup: str


@dataclass(frozen=True, kw_only=True)
class Instance:
    """One run of a container: a restart makes another, with a new id."""

    id: str
    pod_uid: str
    name: str
    running: bool
    resources: Resources | None = None
    """As the runtime applies them. None where only the API server has told of it."""
    has_cpuset: bool = False
    """Whether the runtime keeps a cpuset of its own for it, which a resize would put back."""
    foreign: bool = False
    """Something other than the ORM chose that cpuset."""
    guarded: bool = False
    """It has the mount that a CPU claim brings. That proves nothing: an author can write one."""


ENDING = (Presence.TERMINATING, Presence.GONE)


class Workloads:
    """The node's pods and containers, as the runtime and the API server last told of them."""

    def __init__(self) -> None:
        self.runtime_connected = Latest(False)
        self.own_pid = 0
        """The ORM's process id on the host, once the runtime is connected."""
        self.guard_used = Latest(None)
        """Touched when the runtime creates a container with a CPU claim."""
        self.api_current: Callable[[], bool] = lambda: False
        """Whether a pod's absence from the API server's list means anything now."""
        self.api_configured = False
        self.informed = False
        """Whether what runs has been learnt at all since start-up."""
        self.introduced: dict[str, Pod] = {}
        """Pods that a program which embeds the ORM vouches for."""
        self._sandboxes: dict[str, dict[str, Sandbox]] = {}
        self._instances: dict[str, dict[str, Instance]] = {}
        self.pods = Latest(PodIndex())
        self._unseen: set[str] = set()
        """Pods that the runtime has shown before the API server has. They are new, not gone."""

    # What the runtime says.

    def synchronize(self, sandboxes: Iterable[Sandbox], instances: Iterable[Instance]) -> None:
        self._sandboxes, self._instances = {}, {}
        for sandbox in sandboxes:
            self._sandboxes.setdefault(sandbox.pod.node_uid, {})[sandbox.id] = sandbox
        for instance in instances:
            self.note_instance(instance)
        self._unseen &= self._sandboxes.keys()
        self.informed = True

    def note_sandbox(self, sandbox: Sandbox) -> None:
        uid = sandbox.pod.node_uid
        first = uid not in self._sandboxes
        self._sandboxes.setdefault(uid, {})[sandbox.id] = sandbox
        if first and not self._listed(uid):
            self._unseen.add(uid)

    def forget_sandbox(self, sandbox: Sandbox) -> None:
        uid = sandbox.pod.node_uid
        remaining = self._sandboxes.get(uid, {})
        remaining.pop(sandbox.id, None)
        if not remaining:
            self._sandboxes.pop(uid, None)
            self._instances.pop(uid, None)
            self._unseen.discard(uid)

    def note_instance(self, instance: Instance) -> None:
        self._instances.setdefault(instance.pod_uid, {})[instance.id] = instance

    def forget_instance(self, instance: Instance) -> None:
        remaining = self._instances.get(instance.pod_uid, {})
        remaining.pop(instance.id, None)
        if not remaining:
            self._instances.pop(instance.pod_uid, None)

    # What the API server says.

    def note_pod(self, old: Pod | None, new: Pod | None) -> None:
        self.pods.value.update(old, new)
        if new and self._listed(new.node_uid):
            self._unseen.discard(new.node_uid)
        self.pods.touch()

    def _listed(self, uid: str) -> Pod | None:
        return self.pods.value.get(uid, self._key(uid))

    def _key(self, uid: str) -> Key | None:
        """The pod's name according to the runtime, which a mirror pod cannot forge."""
        return next((each.pod.key for each in self.sandboxes(uid)), None)

    async def await_spec(self, uid: str, *, deadline: float) -> None:
        """Wait for the API server to show the pod, unless the watch is down."""
        if self.api_current():
            await self._until_shown(uid, deadline)

    async def may_be_system(self, uid: str, *, deadline: float) -> bool:
        """`is_system`, but True for any unknown pod while the API server is away."""
        if (pod := self.pod(uid)) and is_system(pod):
            return True
        if not self.api_configured or self.api_current():
            return False
        await self._until_shown(uid, deadline)  # The watch may only be listing again.
        return is_system(pod) if (pod := self.spec(uid)) else not self.api_current()

    async def _until_shown(self, uid: str, deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.pods.until(lambda _: self.spec(uid))

    # Both together.

    def uids(self) -> set[str]:
        return self._sandboxes.keys() | self.pods.value.uids()

    def spec(self, uid: str) -> Pod | None:
        """The API server's pod."""
        return self._listed(uid) or self.introduced.get(uid)

    def pod(self, uid: str) -> Pod | None:
        """The API server's pod, else one made up of the containers that the runtime has shown."""
        applied = {
            each.name: each.resources
            for each in self._instances.get(uid, {}).values()
            if each.resources and each.running
        }
        if pod := self.spec(uid):
            return _as_applied(pod, applied) if pod.qos_class == "Guaranteed" else pod
        if not (sandboxes := self.sandboxes(uid)):
            return None
        shown = tuple(Container(name=name, resources=each) for name, each in applied.items())
        return replace(sandboxes[-1].pod, spec=PodSpec(containers=shown))

    def sandboxes(self, uid: str) -> list[Sandbox]:
        return list(self._sandboxes.get(uid, {}).values())

    def instances(self, uid: str) -> dict[str, Instance]:
        """By id: those that the runtime has shown, and any others in the pod's status."""
        known = self._instances.get(uid, {})
        if not (pod := self.spec(uid)):
            return known
        status = pod.status
        listed = {
            id_: Instance(id=id_, pod_uid=uid, name=each.name, running="running" in each.state)
            for each in status.all_container_statuses
            if (id_ := each.container_id.rpartition("/")[2])
        }
        return listed | known

    def foreign_instance(self) -> Instance | None:
        """A live container whose cpuset someone else chose."""
        every = (each for known in self._instances.values() for each in known.values())
        return next((each for each in every if each.foreign and each.running), None)

    def presence(self, uid: str, *, static: bool = False) -> Presence:
        if uid in self.introduced:
            return Presence.PRESENT
        current = self.api_current() and uid not in self._unseen
        return self.pods.value.presence(uid, current=current, static=static, key=self._key(uid))

    def running(self, uid: str) -> list[Instance]:
        return [each for each in self.instances(uid).values() if each.running]


def _as_applied(pod: Pod, applied: Mapping[str, Resources]) -> Pod:
    """The pod with the sizes that the runtime applies, where its spec gives others.

    The spec is ahead while kubelet defers a resize, and behind while the watch is late.
    """

    def sized(container: Container) -> Container:
        asked = container.resources
        actual = applied.get(container.name, asked).requests
        changed = {
            name: actual[name]
            for name in actual.keys() & asked.requested.keys() & {"cpu", "memory"}
            if parse_quantity(actual[name]) != parse_quantity(asked.requested[name])
        }
        return replace(container, resources=replace(asked, requests=asked.requests | changed))

    spec = replace(
        pod.spec,
        init_containers=tuple(map(sized, pod.spec.init_containers)),
        containers=tuple(map(sized, pod.spec.containers)),
    )
    return replace(pod, spec=spec, status=replace(pod.status, qos_class=pod.qos_class))
