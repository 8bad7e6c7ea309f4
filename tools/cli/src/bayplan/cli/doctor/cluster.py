"""Checks of the API server: the APIs that bayplan uses, and who else writes to them."""

from collections.abc import AsyncIterator, Sequence

import msgspec

from bayplan.cli.cluster.doors import limit_at_the_wrong_door
from bayplan.cli.doctor.findings import Finding
from bayplan.cli.nodes.installation import NAME_LABEL, Installation
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import counted, some
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import AnyObject, Pod
from bayplan.common.kube.resources import PODS
from bayplan.dra.api import GROUP, best_of
from bayplan.dra.snapshot import read_snapshot
from bayplan.informer.objects import DEVICES, NODE_METRICS, NODE_SLOS, TOPOLOGIES
from bayplan.informer.topology.ownership import other_writers
from bayplan.scheduling import pod_requests

CUSTOM_RESOURCES = (TOPOLOGIES, DEVICES, NODE_METRICS, NODE_SLOS)


async def check_dra_api(kube: KubeClient, *, needed: bool) -> AsyncIterator[Finding]:
    served = await kube.served_versions(GROUP)
    if (api := best_of(served)) and api.has_drivers:
        yield Finding("dra-api", "ok", f"{GROUP}/{api.version} is served")
        return
    problem = f"{GROUP} is " + (f"served only as {', '.join(served)}" if served else "not served")
    fix = (
        "use Kubernetes 1.34 or later; on 1.32 and 1.33, turn on the DynamicResourceAllocation "
        f"gate everywhere and give the API server --runtime-config={GROUP}/v1beta1=true"
    )
    if needed:
        yield Finding("dra-api", "fault", problem, fix)
    else:
        yield Finding("dra-api", "skipped", f"{problem}, and nothing that is deployed needs it")


async def check_daemon_sets(installation: Installation) -> AsyncIterator[Finding]:
    """Pods that a quota or Pod Security keeps from being made, of which no node can tell."""
    for service, count in (await installation.missing_pods()).items():
        if count:
            problem = f"{service} has no pod on {counted(count, 'node')} that it is for"
            fix = (
                f"see why: kubectl -n {installation.namespace} describe daemonset/bayplan-{service}"
            )
            yield Finding("services", "fault", problem, fix)


async def check_doors(kube: KubeClient, nodes: Sequence[NodeReports]) -> AsyncIterator[Finding]:
    """Pods that wait for an extended resource which only a claim can reach."""
    waiting = await kube.list_all(PODS, Pod, fields="spec.nodeName=,status.phase=Pending")
    dra = await read_snapshot(kube)
    if "deviceclasses" in dra.unreadable:
        yield Finding("doors", "skipped", "you may not list DeviceClasses")
        return
    askers: dict[tuple[str, int], list[str]] = {}
    for pod in waiting.items:
        for resource, amount in pod_requests(pod).items():
            askers.setdefault((resource, int(amount)), []).append("/".join(pod.key))
    wrong = [
        Finding(
            "doors",
            "warning",
            f"{some(pods)}: {obstacle.cause}",
            f"use {obstacle.would_fit}\n{obstacle.manifest}".strip(),
        )
        for (resource, count), pods in askers.items()
        if (obstacle := limit_at_the_wrong_door(resource, count, dra, nodes))
    ]
    for finding in wrong or [Finding("doors", "ok", "no waiting pod asks at the wrong door")]:
        yield finding


async def check_crds(kube: KubeClient) -> AsyncIterator[Finding]:
    """They are optional, but one that is installed must have the informer's version."""
    absent, usable = [], 0
    for resource in CUSTOM_RESOURCES:
        name = f"{resource.plural}.{resource.group}"
        versions = [
            version
            for version in await kube.served_versions(resource.group)
            if resource.plural in await _plurals(kube, f"{resource.group}/{version}")
        ]
        if resource.version in versions:
            usable += 1
        elif versions:
            problem = f"{name} is served as {', '.join(versions)}, and not as {resource.version}"
            yield Finding("crds", "fault", problem, "upgrade the CRD to its project's current one")
        else:
            absent.append(name)
    if absent:
        note = f"the informer does without what is not installed: {', '.join(absent)}"
        yield Finding("crds", "ok" if usable else "skipped", note)
    elif usable == len(CUSTOM_RESOURCES):
        yield Finding("crds", "ok", "every kind that the informer uses is served")


async def _plurals(kube: KubeClient, api_version: str) -> set[str]:
    listing = msgspec.json.decode(await kube.request("GET", f"/apis/{api_version}"))
    return {each["name"] for each in listing["resources"]}


async def check_api_server(kube: KubeClient) -> Finding:
    try:
        version = msgspec.json.decode(await kube.request("GET", "/version"))["gitVersion"]
    except (ApiError, msgspec.DecodeError, LookupError) as error:
        fix = "check the kubeconfig and --context; on a node, --local does without the cluster"
        return Finding("api-server", "fault", f"{kube.credentials.server}: {error}", fix)
    return Finding("api-server", "ok", f"Kubernetes {version} at {kube.credentials.server}")


async def check_topology_writers(kube: KubeClient, namespace: str) -> AsyncIterator[Finding]:
    """NFD's topology updater and the informer each replace the zones that the other wrote."""
    if TOPOLOGIES.version not in await kube.served_versions(TOPOLOGIES.group):
        yield Finding("topology-writers", "skipped", "NodeResourceTopology is not installed")
        return
    replicas = await kube.list_all(
        PODS, AnyObject, namespace=namespace, labels=f"{NAME_LABEL}=bayplan-informer"
    )
    if replicas.items and all(map(_leaves_topology_alone, replicas.items)):
        yield Finding("topology-writers", "ok", "the informer writes no NodeResourceTopology")
        return
    fix = (
        "keep one: turn NFD's off with topologyUpdater.enable=false, or give the informer "
        "--feature-gates=NodeTopologyReport=false"
    )
    found = [
        Finding(
            "topology-writers",
            "warning",
            f"{writer} and the informer overwrite each other's NodeResourceTopology",
            fix,
            nodes=(topology["metadata"]["name"],),
        )
        for topology in (await kube.list_all(TOPOLOGIES, Json)).items
        for writer in other_writers(topology)
    ]
    for finding in found or [Finding("topology-writers", "ok", "no other writer has been seen")]:
        yield finding


def _leaves_topology_alone(informer: AnyObject) -> bool:
    container = informer.spec["containers"][0]
    variables = (each.get("value", "") for each in container.get("env", ()))
    return any("NodeTopologyReport=false" in s for s in (*container.get("args", ()), *variables))
