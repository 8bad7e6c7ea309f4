"""Has the runtime wait, as it starts a container, until the driver's limit is set."""

from pathlib import Path

from bayplan.dra_driver.limits.enforcer import Enforcer
from bayplan.node.containers.cgroups import Container
from bayplan.node.nri import Plugin, cgroup_of
from bayplan.wire import nri_pb2 as nri


class LimitingPlugin(Plugin):
    """Sets limits in NRI's StartContainer: after the cgroup is made, before the program runs."""

    def __init__(self, socket: Path, enforcer: Enforcer) -> None:
        super().__init__(socket, name="bayplan-gpu-limits", index="60", budget=1.5)
        self._enforcer = enforcer

    async def start_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        starting = Container(container.id, pod.uid, cgroup_of(container))
        await self._enforcer.limit_new(starting, container.name)
