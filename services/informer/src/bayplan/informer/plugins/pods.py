"""The node's pods: pushed by the API server, and checked against kubelet."""

import re
from collections.abc import Collection, Iterable

import structlog
from prometheus_client import Counter

from bayplan.common.aio.tasks import Supervisor, cancel_all
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Pod
from bayplan.common.kube.resources import PODS
from bayplan.common.kubelet.layout import pod_cgroup_dir
from bayplan.informer.objects import PodMeta, SafePod, uid_on_node
from bayplan.informer.plugin import POLLED, PluginContext
from bayplan.node.pods import PodIndex

_QOS_CLASSES = ("Guaranteed", "Burstable", "BestEffort")
log = structlog.get_logger()
RELISTS = Counter("bayplan_informer_pod_relists", "Pod lists fetched because kubelet disagreed.")


async def pods_informer(context: PluginContext) -> None:
    cluster, state, node = context.cluster, context.state, context.node_name
    watch = ListWatch(
        cluster.client,
        PODS,
        SafePod,
        fields=f"spec.nodeName={node}",
        on_change=lambda old, new: cluster.signals.send("pod-watch", node),
    )

    async def follow() -> None:
        checked: set[str] = set()
        while True:
            watching = tasks.start("watch-pods", watch.run)
            try:
                await _disagreement(context, watch, checked)
            finally:
                await cancel_all([watching])
            RELISTS.inc()
            log.info("kubelet disagrees; listing the pods again", node=node, pods=len(checked))

    async with Supervisor() as tasks:
        tasks.start("check-pods", follow)
        await watch.synced.until(bool)
        driver = ""
        async for _ in context.changes("pod-watch", "static_pods", "kubelet_config"):
            previous, driver = driver, _cgroup_driver(context)
            known = {id(meta.pod): meta for meta in state.pods} if driver == previous else {}
            pods = _merge(watch.objects.value.values(), state.static_pods)
            state.pods = tuple(known.get(id(pod)) or _describe(pod, driver) for pod in pods)
            context.synced()


def _merge(from_api: Collection[Pod], static: Iterable[Pod]) -> list[Pod]:
    """A static pod counts once: as its mirror if it has one, since that has the status."""
    pods = {pod.key: pod for pod in static if _is_well_formed(pod)}
    static_keys = {pod.metadata.uid: key for key, pod in pods.items()}
    for pod in PodIndex(from_api):
        # Kubelet's own list tells a static pod's real mirror from a forged one.
        if static_keys.get(pod.node_uid, pod.key) == pod.key:
            pods[pod.key] = pod
    return [pods[key] for key in sorted(pods)]


def _is_well_formed(pod: Pod) -> bool:
    """No API server has validated what kubelet lists."""
    try:
        return (
            re.fullmatch("[0-9a-f-]{1,64}", pod.metadata.uid) is not None
            and pod.qos_class in _QOS_CLASSES
            and abs(pod.spec.priority or 0) < 1 << 31
        )
    except ValueError:
        return False


def _cgroup_driver(context: PluginContext) -> str:
    if (driver := context.cluster.config.cgroup_driver) != "auto":
        return driver
    config = context.state.kubelet_config
    return "" if config is None else str(config.get("cgroupDriver", "cgroupfs"))


def _describe(pod: Pod, driver: str) -> PodMeta:
    uid = uid_on_node(pod)
    folder = pod_cgroup_dir(uid, pod.qos_class, systemd=driver == "systemd") if driver else ""
    return PodMeta(pod, uid, folder)


async def _disagreement(
    context: PluginContext, watch: ListWatch[SafePod], checked: set[str]
) -> None:
    """Waits for pods that kubelet and the watch disagree on twice running, and notes them."""
    state, before = context.state, set[str]()
    polls = context.changes(POLLED)
    await anext(polls)
    while True:
        await anext(polls)
        pods = watch.objects.value.values()
        known = {pod.node_uid for pod in pods} | {pod.metadata.uid for pod in state.static_pods}
        running = {pod.node_uid for pod in pods if pod.status.phase == "Running"}
        now = set(state.kubelet_uids - known) | (running - state.kubelet_uids)
        if (now & before) - checked:
            checked.clear()
            checked.update(now)
            return
        before = now
