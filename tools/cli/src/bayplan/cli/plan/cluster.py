"""Reads what a plan against a live cluster needs, beside the nodes' reports."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from bayplan.cli.access import Access
from bayplan.cli.explain.dra_objects import DraObjects, read_dra_objects
from bayplan.cli.nodes.reading import read_nodes
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.values import from_json
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import NODES, Resource
from bayplan.dra.api import discover

RUNTIME_CLASSES = Resource("node.k8s.io", "v1", "runtimeclasses")


@dataclass(frozen=True, kw_only=True)
class ClusterFacts:
    dra: DraObjects
    node_specs: Mapping[str, Json]
    """By node: its taints, and whether it is cordoned."""
    objects: Sequence[Object] = ()
    """The claims, claim templates and RuntimeClasses that pods may name."""
    unreadable: Sequence[str] = ()
    """The kinds that the user may not list."""


async def read_cluster_facts(kube: KubeClient, namespaces: Iterable[str]) -> ClusterFacts:
    """Each kind needs a right of its own, and is done without if that is lacking."""
    api, unreadable = await discover(kube), []

    async def listed(kind: str, resource: Resource, namespace: str = "") -> list[Json]:
        with suppress(ApiError):
            listing = await kube.list_all(resource, Json, namespace=namespace)
            return [each | {"kind": kind} for each in listing.items]
        unreadable.append(resource.plural)
        return []

    found = await listed("RuntimeClass", RUNTIME_CLASSES)
    for namespace in sorted(set(namespaces)) if api else ():
        assert api
        templates = Resource(api.claims.group, api.version, "resourceclaimtemplates")
        found += await listed("ResourceClaim", api.claims, namespace)
        found += await listed("ResourceClaimTemplate", templates, namespace)
    nodes = await listed("Node", NODES)
    dra = await read_dra_objects(kube, api)
    return ClusterFacts(
        dra=dra,
        node_specs={each["metadata"]["name"]: each.get("spec", {}) for each in nodes},
        objects=[Object(from_json(each, "the cluster"), ()) for each in found],
        unreadable=sorted(
            {*unreadable, *["deviceclasses or resourceslices"] * (dra.devices is None)}
        ),
    )


async def read_cluster(
    access: Access, namespaces: Iterable[str]
) -> tuple[list[NodeReports], ClusterFacts]:
    if not (credentials := access.credentials()):
        raise ConfigError("no cluster is configured; pass --kubeconfig or set $KUBECONFIG")
    async with KubeClient(credentials) as kube, aclosing(read_nodes(access)) as looks:
        return await anext(looks), await read_cluster_facts(kube, namespaces)
