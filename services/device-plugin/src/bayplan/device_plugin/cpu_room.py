"""Where exclusive CPUs are free, by the ORM's last report. It is never asked, so never awaited."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from bayplan.common.reports.reader import ReportFollower
from bayplan.common.reports.view import FRESH
from bayplan.device_plugin.holders import Holders
from bayplan.hardware.device import Device
from bayplan.node.holdings.counting import cpu_nodes


class CpuRoom:
    """Tells on which NUMA nodes a container's devices would have exclusive CPUs beside them."""

    def __init__(self, run_dir: Path, holders: Holders) -> None:
        self._orm = ReportFollower(run_dir, "orm")
        self._holders = holders
        self.run = self._orm.run

    def by_numa_node(self, resource: str, devices: Mapping[str, Device]) -> dict[int, float]:
        """The exclusive CPUs that one more container could expect. Empty if no ORM gives any."""
        view = self._orm.view.value
        if view.freshness != FRESH or not view.report:
            return {}
        if (orm := view.report.placements).mode not in ("annotated", "all"):
            return {}
        # Imported late: the planner takes memory that a node without an ORM can keep.
        from bayplan.placement.device_choice import cpu_room

        held = {cpu for pod in orm.pods for each in pod.containers for cpu in each.cpus}
        node_of = cpu_nodes(orm.machine)
        free = Counter(
            node
            for cpu in set(orm.allocatable_cpus) - held
            if (node := node_of.get(cpu)) is not None
        )
        # Kubelet admits a whole burst of pods before the ORM sees the first of their containers.
        placed = {pod.pod.uid for pod in orm.pods}
        pending = Counter(
            node
            for holding in self._holders.starting(resource)
            if holding.pod_uid not in placed
            for node in {devices[id_].numa_node for id_ in holding.given.ids if id_ in devices}
            if node is not None
        )
        return {node: cpu_room(node, free, pending) for node in free}
