"""Runs every check that can be made from here, and says which could not."""

import json
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, get_args

from bayplan.cli.cluster.facts import read_facts
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.doctor import backends, cluster, host, reports, rights
from bayplan.cli.doctor.findings import Check, Finding, collate
from bayplan.cli.doctor.patient import Patient
from bayplan.cli.doctor.visit import visit
from bayplan.cli.nodes.attention import OF_THE_CLUSTER
from bayplan.cli.nodes.direct import all_of, with_silent_services
from bayplan.cli.nodes.installation import Installation, ServicePod
from bayplan.cli.nodes.reading import Look, look_at_cluster
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.sockets import has_sockets, read_this_node
from bayplan.cli.output import counted
from bayplan.common.errors import CommandError
from bayplan.common.inspection.host import HostFacts, HostPaths, examine_host
from bayplan.common.kube.accounts import DEFAULT_NAMESPACE
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES
from bayplan.informer.client import NotDeployedError

_ON_THE_NODE = "it needs the node itself: pass --node NAME or --all-nodes"
_WHY_SKIPPED: dict[Check, str] = {
    **dict.fromkeys(("kubelet-folders", "nri", "required-plugins", "cdi"), _ON_THE_NODE),
    **dict.fromkeys(
        ("kubelet-policies", "reserved-cpus", "services", "pods"), "no node's report is known"
    ),
    "nodes": "the Nodes were not read",
    "redis": "none is known; --redis-url names one",
    "collector": "none is known; --otlp-endpoint names one",
}


@dataclass(frozen=True, kw_only=True)
class _NodeFacts:
    reports: NodeReports
    namespace: str = DEFAULT_NAMESPACE
    host: HostFacts | None = None
    kubelet_config: dict[str, Any] = field(default_factory=dict)
    runtime_version: str = ""
    orm_pod: ServicePod | None = None
    findings: Sequence[Finding] = ()
    """What went wrong in gathering these."""


async def examine(patient: Patient) -> list[Finding]:
    paths = HostPaths(**{each.name: getattr(patient, each.name) for each in fields(HostPaths)})
    on_a_node = has_sockets(patient) or os.access(patient.kubelet_dir, os.W_OK)
    here = None
    if patient.local or (on_a_node and not patient.names_a_cluster):
        here = _NodeFacts(reports=await read_this_node(patient), host=await examine_host(paths))
    findings: list[Finding] = []
    nodes = [here] if here else []
    if credentials := patient.credentials():
        async with KubeClient(credentials) as kube:
            findings.append(reachable := await cluster.check_api_server(kube))
            if reachable.level == "ok":
                installation = await Installation.find(kube)
                look = await look_at_cluster(installation, patient)
                nodes = await _gather(installation, look, patient, paths, here)
                findings += _check_reading(look, installation.namespace, nodes)
                overview = Overview([node.reports for node in nodes], None, await read_facts(kube))
                findings += reports.check_cluster_attention(overview, installation.namespace)
                findings += [each async for each in _examine_cluster(installation, look, nodes)]
    elif not here or patient.node or patient.all_nodes:
        advice = "no cluster is configured; pass --kubeconfig"
        raise CommandError(advice if here else f"this is no node, and {advice}")
    for node in nodes:
        findings += [replace(each, nodes=(node.reports.name,)) for each in _examine_node(node)]
    if patient.redis_url:
        findings.append(await backends.check_redis(patient.redis_url, patient.redis_password_file))
    if patient.otlp_endpoint:
        findings.append(await backends.check_collector(patient.otlp_endpoint))
    if any(each.check == "pods" and each.kind in OF_THE_CLUSTER for each in findings):
        findings = [each for each in findings if (each.check, each.level) != ("pods", "ok")]
    unmade = set(get_args(Check)) - {finding.check for finding in findings}
    findings += [Finding(c, "skipped", _WHY_SKIPPED.get(c, "it needs the cluster")) for c in unmade]
    return collate(findings)


async def _gather(
    installation: Installation,
    look: Look,
    patient: Patient,
    paths: HostPaths,
    here: _NodeFacts | None,
) -> list[_NodeFacts]:
    kube = installation.kube
    nodes = {node.name: node for node in look.nodes}
    if here:  # A node's sockets know better than the informer, which knows more.
        known = nodes.get(here.reports.name, here.reports)
        own = replace(here.reports, state=known.state, pods=known.pods)
        own = look.marked(own)
        nodes[known.name] = with_silent_services(own, look.service_pods.get(known.name, {}))
    visits = set(patient.node or ())
    if unknown := visits - nodes.keys():
        raise CommandError(f"--node: no node named {min(unknown)} is known")
    service_pods = look.service_pods
    if not service_pods and (here or visits or patient.all_nodes):
        with suppress(ApiError):
            service_pods = await installation.service_pods()

    async def facts_of(node: NodeReports) -> _NodeFacts:
        pods = service_pods.get(node.name, {})
        facts = _NodeFacts(reports=node, namespace=installation.namespace, orm_pod=pods.get("orm"))
        if node.ready is False and not (here and node.name == here.reports.name):
            return facts
        facts = replace(facts, kubelet_config=await _kubelet_config(kube, node))
        if here and node.name == here.reports.name:
            facts = replace(facts, host=here.host)
        elif node.name in visits or (patient.all_nodes and pods):
            facts = await _visited(kube, facts, list(pods.values()), paths)
        if facts.host:
            with suppress(ApiError):
                info = (await kube.get(NODES, node.name, Node)).status.node_info
                facts = replace(facts, runtime_version=info.get("containerRuntimeVersion", ""))
        return facts

    return await all_of(map(facts_of, nodes.values()))


async def _kubelet_config(kube: KubeClient, node: NodeReports) -> dict[str, Any]:
    """The informer's copy; else kubelet's own, for a user who may use nodes/proxy."""
    if node.state.kubelet_config_json:
        return dict(json.loads(node.state.kubelet_config_json))
    if node.deployed and node.ready:
        with suppress(ApiError, ValueError, LookupError):
            path = f"{NODES.path(node.name, subresource='proxy')}/configz"
            return dict(json.loads(await kube.request("GET", path))["kubeletconfig"])
    return {}


async def _visited(
    kube: KubeClient, facts: _NodeFacts, pods: Sequence[ServicePod], paths: HostPaths
) -> _NodeFacts:
    try:
        if not pods:
            raise CommandError("no service of bayplan has a pod there, whose image could be run")
        beside = min(pods, key=lambda pod: bool(pod.trouble))
        return replace(facts, host=await visit(kube, beside, paths))
    except (ApiError, CommandError) as error:
        fix = f"you need create, get and delete on pods in {facts.namespace}; or run doctor there"
        return replace(facts, findings=[Finding("nodes", "fault", f"not examined: {error}", fix)])


def _check_reading(look: Look, namespace: str, nodes: Sequence[_NodeFacts]) -> Iterator[Finding]:
    if look.informer_error is None:
        yield Finding("informer", "ok", f"it knows {counted(len(look.informed), 'node')}")
        yield from backends.check_reports_arrive(look.informed, [node.reports for node in nodes])
    elif isinstance(look.informer_error, NotDeployedError):
        yield Finding("informer", "skipped", "it has no pod, so each node is asked directly")
    else:
        fix = f"see why: kubectl -n {namespace} logs deployment/bayplan-informer"
        yield Finding("informer", "fault", str(look.informer_error), fix)
    if look.error:
        fix = "get the rights that the manual's page on the command lists"
        yield Finding("services", "fault", f"the nodes cannot be asked: {look.error}", fix)
    elif not nodes and isinstance(look.informer_error, NotDeployedError):
        fix = "install bayplan; if it is in another namespace, set BAYPLAN_NAMESPACE"
        yield Finding("services", "warning", f"namespace {namespace} has no pod of bayplan", fix)


async def _examine_cluster(
    installation: Installation, look: Look, nodes: Sequence[_NodeFacts]
) -> AsyncIterator[Finding]:
    kube, namespace = installation.kube, installation.namespace
    known = [node.reports for node in nodes]
    deployed = {service for node in known for service in node.deployed}
    needs_dra = "dra-driver" in deployed or any(node.orm.mode == "claims" for node in known)
    has_informer = not isinstance(look.informer_error, NotDeployedError)
    deployed |= {"informer"} if look.informer_error is None else set()
    groups: list[tuple[Sequence[Check], AsyncIterator[Finding]]] = [
        (["services"], cluster.check_daemon_sets(installation)),
        (["dra-api"], cluster.check_dra_api(kube, needed=needs_dra)),
        (["doors"], cluster.check_doors(kube, known)),
        (["rbac"], rights.check_rbac(kube, namespace, deployed)),
        (["confinement"], rights.check_confinement(kube, namespace, deployed)),
        (["redis", "collector"], backends.check_configured_services(kube, namespace)),
    ]
    if has_informer:
        groups += [(["crds"], cluster.check_crds(kube))]
        groups += [(["topology-writers"], cluster.check_topology_writers(kube, namespace))]
    else:
        yield Finding("crds", "skipped", "only the informer uses any")
        yield Finding("topology-writers", "skipped", "only the informer writes topologies")
    for checks, findings in groups:
        try:
            async for finding in findings:
                yield finding
        except ApiError as error:
            for check in checks:
                if error.status == 403:
                    yield Finding(check, "skipped", f"you may not look: {error}")
                else:
                    yield Finding(check, "fault", str(error), "check the API server, and try again")


def _examine_node(facts: _NodeFacts) -> Iterator[Finding]:
    node, own, kubelet = facts.reports, facts.host, facts.kubelet_config
    found = [*facts.findings, *reports.check_attention(node, facts.namespace)]
    if own:
        kubelet = kubelet | own.kubelet.policies
        annotations = facts.orm_pod.metadata.annotations if facts.orm_pod else None
        found += [
            *host.check_kubelet_folders(own.kubelet),
            host.check_nri_socket(own, node),
            host.check_required_plugins(own, node, facts.runtime_version, annotations),
            host.check_cdi(own.runtime, node),
        ]
    if own or node.ready is not False:  # Of a node that is down, the last reports prove nothing.
        found += [
            *reports.check_kubelet_contact(node),
            *reports.check_policies(node, kubelet),
            reports.check_reserved_cpus(node, kubelet),
            *reports.check_enforcement(node, nri_listens=bool(own and not own.nri_error)),
        ]
    # A check that has found trouble on this node does not also say ok.
    troubled = {each.check for each in found if each.level in ("warning", "fault")}
    yield from (each for each in found if each.level != "ok" or each.check not in troubled)
