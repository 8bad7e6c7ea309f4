"""Pins containers, and fences in those that have yet to start.

A *fence* is the cpuset of a pod's cgroup, or of a QoS class's. It leaves out the exclusive CPUs of
every pod outside it. The kernel passes it down, so a container that starts while the ORM is away is
kept off those CPUs too. Only a new Guaranteed pod has no fence above it.

On cgroup v1 a cpuset must lie inside its parent's. So fences are widened first, from the top, then
containers move, and then fences are narrowed, from the bottom.

On v2, systemd would clear the QoS classes' fences, so it is told of those two. It is not told of
each pod's, which would take a call for each pod whenever an exclusive CPU changed hands.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bayplan.orm.enforce.cgroups import CgroupTree, ContainerCgroup, OwnCgroupError, PodCgroup
from bayplan.orm.enforce.controller import CpuLayout, PassOutcome
from bayplan.orm.enforce.qos_slices import QosSlices
from bayplan.orm.enforce.systemd import DropIns
from bayplan.orm.metrics import CGROUP_DRIFT, CGROUP_ERRORS, CGROUP_WRITES, INTRUSIONS
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import Confinement

Pods = Mapping[str, PodCgroup]


class Cpusets:
    """The controller of containers' cpusets and CFS quotas, and of the fences around them."""

    def __init__(self, settings: Settings) -> None:
        self.tree = CgroupTree(settings.cgroups)
        self.drop_ins = DropIns(settings.transient_units)
        self._slices = QosSlices(settings.systemd_socket)
        self._applied: dict[str, Confinement] = {}
        """What each container's cgroup was last given, by its path."""
        self._exclusive: frozenset[int] | None = None
        """As of the last pass."""

    def apply(self, layout: CpuLayout) -> PassOutcome:
        found = self.tree.scan() or {}
        # The tree may also hold another kubelet's pods. A root with a known pod is this node's.
        roots = {found[uid].root for uid in found.keys() & layout.by_cpus.keys()} - {""}
        pods = {u: pod for u, pod in found.items() if u in layout.by_cpus or pod.root in roots}
        if layout.unaided or self._exclusive is None:
            self._count_intruders(layout, pods)
        self._exclusive = layout.exclusive
        present = {cgroup.path for pod in pods.values() for cgroup in pod.containers}
        self._applied = {path: self._applied[path] for path in present & self._applied.keys()}
        failures = self._apply(layout, pods, self.tree.qos_cgroups(roots))
        self.drop_ins.remove_ended()
        return PassOutcome(failures=failures)

    def apply_to_pod(self, layout: CpuLayout, uid: str, path: str) -> None:
        """`apply` for one pod, whose cgroup the runtime calls `path`."""
        if path and (pod := self.tree.scan_pod(path, uid)):
            self._apply(layout, {uid: pod}, ())
        else:
            self.apply(layout)

    def stand_down(self) -> None:
        """Open every fence. Containers keep their cpusets."""
        pods = [pod for pod in (self.tree.scan() or {}).values() if pod.path]
        if allowed := self.tree.allowed("cpus"):
            above = self.tree.qos_cgroups({pod.root for pod in pods})
            for path in (*above, *(pod.path for pod in pods)):
                self.tree.widen(path, allowed)
            for path in () if self.tree.is_v1 else above:
                self._slices.allow(path, frozenset())

    def _apply(self, layout: CpuLayout, pods: Pods, qos_cgroups: Iterable[str]) -> dict[str, str]:
        """Gives the failures, by pod UID. Of the QoS cgroups, only those given are narrowed."""
        tree, allowed = self.tree, self.tree.allowed("cpus")
        targets = [
            (uid, cgroup, _target(layout, uid, cgroup, allowed))
            for uid, pod in pods.items()
            for cgroup in pod.containers
        ]
        common = (allowed or frozenset()) - layout.exclusive
        inside = {u: common | layout.held.get(u, common) for u, pod in pods.items() if pod.path}
        for uid, _, target in targets:
            if uid in inside:
                inside[uid] |= target.cpus
        fences = {pods[uid].path: cpus & allowed for uid, cpus in inside.items() if allowed}
        above = dict.fromkeys(qos_cgroups, common)
        narrowed = [*fences, *above]
        for pod in (pod for pod in pods.values() if pod.qos_cgroup and pod.path in fences):
            above[pod.qos_cgroup] = above.get(pod.qos_cgroup, common) | fences[pod.path]
        fences = above | fences

        for path, cpus in () if tree.is_v1 else above.items():
            try:
                if path in narrowed:
                    self._slices.allow(path, frozenset() if cpus == allowed else cpus)
                else:
                    self._slices.add(path, cpus)
            except OSError:
                CGROUP_ERRORS.inc()  # The fence is written all the same. The next pass tries again.

        failures, blocked = {}, {}
        for path, cpus in fences.items():
            try:
                tree.widen(path, cpus)
            except OSError as error:
                CGROUP_ERRORS.inc()
                blocked[path] = f"{path} cannot be changed: {error.strerror}"
        for uid in pods.keys() & layout.held.keys():
            if why := blocked.get(pods[uid].qos_cgroup) or blocked.get(pods[uid].path):
                failures[uid] = why
        # The others leave a CPU before its holder arrives.
        for uid, cgroup, target in sorted(targets, key=lambda each: each[2].exclusive):
            try:
                self._confine(pods[uid], cgroup, target, allowed)
            except OSError as error:
                # The ORM cannot write its own container's cgroup, but its pod's fence holds it.
                fenced = isinstance(error, OwnCgroupError) and pods[uid].path in fences
                if tree.exists(cgroup) and (uid in layout.held or not fenced):
                    CGROUP_ERRORS.inc()
                    failures[uid] = f"{cgroup.path} cannot be changed: {error.strerror}"
        for path in (path for path in narrowed if fences[path]):
            try:
                tree.narrow(path, fences[path])
            except OSError:
                CGROUP_ERRORS.inc()  # As when a cgroup was made meanwhile. The next pass does it.
        return failures

    def _confine(
        self,
        pod: PodCgroup,
        cgroup: ContainerCgroup,
        target: Confinement,
        allowed: frozenset[int] | None,
    ) -> None:
        cpus = target.cpus if target.cpus != (cgroup.cpus or allowed) else frozenset()
        mems = target.mems if target.mems != cgroup.mems else frozenset()
        if cpus or mems:
            self.tree.confine(cgroup, cpus, mems)
            CGROUP_WRITES.inc()
            CGROUP_DRIFT.inc(self._applied.get(cgroup.path) == target)
        self._applied[cgroup.path] = target
        if target.exclusive:
            for path in filter(None, (pod.path, cgroup.path)):
                self.tree.limit(path, None)
            self.drop_ins.record(pod.path, Confinement(exclusive=True))
        elif target.quota_millis:
            self.tree.limit(cgroup.path, target.quota_millis)
        self.drop_ins.record(cgroup.path, target)

    def _count_intruders(self, layout: CpuLayout, pods: Pods) -> None:
        """Count the pods with a new container on CPUs that another pod held as it started."""
        held = layout.exclusive if self._exclusive is None else layout.exclusive & self._exclusive
        for uid, pod in pods.items():
            others = held - layout.held.get(uid, frozenset())
            new = (each for each in pod.containers if each.path not in self._applied)
            INTRUSIONS.inc(any(others & self.tree.effective_cpus(each.path) for each in new))


def _target(
    layout: CpuLayout, uid: str, cgroup: ContainerCgroup, allowed: frozenset[int] | None
) -> Confinement:
    """Where a container belongs. One that nobody has named yet is known by its present CPUs."""
    own = layout.by_cpus.get(uid, {})
    target = layout.by_id.get(cgroup.id) or own.get(cgroup.cpus, layout.shared)
    if allowed and not target.exclusive and not target.cpus <= allowed:
        return replace(target, cpus=target.cpus & allowed)
    return target
