"""Reads what no node reports: the scheduler's objects, pods that do not run, and the inventory."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from bayplan.cli.access import list_if_allowed
from bayplan.cli.nodes.installation import Installation, ServicePod
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import AnyObject, ConfigMap
from bayplan.common.kube.resources import CONFIG_MAPS, NODES, PODS
from bayplan.dra.snapshot import Snapshot, read_snapshot
from bayplan.hardware.inventory.live import file_digest


@dataclass(frozen=True, kw_only=True)
class ClusterFacts:
    """Each part is empty where no cluster was asked, or the user may not read it."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    nodes: Sequence[AnyObject] = ()
    pending_pods: Sequence[Json] = ()
    failed_pods: Sequence[Json] = ()
    inventory_digests: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By node and service: that of the ConfigMap's file which the service is to read."""
    unreadable: Sequence[str] = ()
    time: float = field(default_factory=time.time)


async def read_facts(kube: KubeClient, name: str = "") -> ClusterFacts:
    """Of one node, or of all."""

    async def dra() -> Snapshot:
        with suppress(ApiError):
            return await read_snapshot(kube)
        return Snapshot(unreadable=["resourceslices"])

    on_node = f",spec.nodeName={name}" * bool(name)
    snapshot, nodes, pending, failed, digests = await asyncio.gather(
        dra(),
        list_if_allowed(kube, NODES, AnyObject, fields=name and f"metadata.name={name}"),
        list_if_allowed(kube, PODS, Json, fields=f"status.phase=Pending{on_node}"),
        list_if_allowed(kube, PODS, Json, fields=f"status.phase=Failed{on_node}"),
        _inventory_digests(kube, name),
    )
    unreadable = ["nodes"] * (nodes is None) + ["pods"] * (None in (pending, failed))
    return ClusterFacts(
        snapshot=snapshot,
        nodes=nodes or (),
        pending_pods=pending or (),
        failed_pods=failed or (),
        inventory_digests=digests,
        unreadable=sorted({*unreadable, *snapshot.unreadable}),
    )


async def _inventory_digests(kube: KubeClient, node: str) -> dict[tuple[str, str], str]:
    digests = {}
    with suppress(ApiError):
        installation = await Installation.find(kube)
        by_node = await installation.service_pods(node)
        maps: dict[str, ConfigMap | None] = {}
        for pod in (pod for pods in by_node.values() for pod in pods.values()):
            if source := _inventory_source(pod):
                name, key = source
                if name not in maps:
                    where = installation.namespace
                    maps[name] = await kube.find(CONFIG_MAPS, name, ConfigMap, namespace=where)
                if (found := maps[name]) and key in found.data:
                    digests[pod.node, pod.service] = file_digest(found.data[key].encode())
    return digests


def _inventory_source(pod: ServicePod) -> tuple[str, str] | None:
    """The ConfigMap and the key behind the service's --config, if it comes from one."""
    flags = [each for each in pod.container.get("args", ()) if each.startswith("--config=")]
    if not flags:
        return None
    path = PurePosixPath(flags[-1].partition("=")[2])
    mounts = pod.container.get("volumeMounts", ())
    names = {each["name"] for each in mounts if PurePosixPath(each["mountPath"]) == path.parent}
    volumes = (each for each in pod.spec.get("volumes", ()) if each["name"] in names)
    return next(((v["configMap"]["name"], path.name) for v in volumes if "configMap" in v), None)
