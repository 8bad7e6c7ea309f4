"""Runs every check that can be made from here, and says which could not."""

import json
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from bayplan.cli.access import SYSTEM_NAMESPACE, Access, CommandError
from bayplan.cli.doctor import backends, cluster, host, reports
from bayplan.cli.doctor.findings import Check, Finding, collate
from bayplan.cli.nodes.reading import from_informer, has_sockets, read_this_node
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.reports.view import NODE_SERVICES
from bayplan.informer.client import NotDeployedError, connect_informer

_NEEDS: dict[Check, str] = {
    "kubelet-folders": "run this on a node, or deploy podresources",
    "nri": "run this on a node, or deploy the ORM",
    "cdi": "run this on a node",
    "redis": "none is known; --redis-url names one",
    "collector": "none is known; --otlp-endpoint names one",
    **dict.fromkeys(("kubelet-policies", "reserved-cpus", "services"), "no node's report is known"),
}


@dataclass(frozen=True, kw_only=True)
class Patient:
    access: Access
    host: host.Host
    redis_url: str | None = None
    redis_password_file: Path | None = None
    otlp_endpoint: str | None = None

    @property
    def on_a_node(self) -> bool:
        """And with the rights to look at it."""
        access = self.access
        signs = has_sockets(access.run_dir) or os.access(self.host.kubelet_dir, os.W_OK)
        return access.local or (signs and not access.names_a_cluster)


async def examine(patient: Patient) -> list[Finding]:
    here = await read_this_node(patient.access.run_dir) if patient.on_a_node else None
    credentials = patient.access.credentials()
    if not (here or credentials):
        raise CommandError("this is no node, and no cluster is configured; pass --kubeconfig")
    findings: list[Finding] = []
    informed: list[NodeReports] = []
    if credentials:
        async with KubeClient(credentials) as kube:
            findings.append(reachable := await cluster.check_api_server(kube))
            if reachable.level == "ok":
                informed, finding = await _ask_informer(kube, patient.access)
                findings += [finding, *backends.check_reports_arrive(informed, here)]
                deployed = _deployed([*informed, *filter(None, [here])])
                deployed |= {"informer"} if finding.level == "ok" else set()
                findings += [each async for each in _examine_cluster(kube, deployed)]

    nodes = {node.name: node for node in informed}
    if here:
        # A node's sockets know better than the informer, which knows more.
        nodes[here.name] = replace(here, state=nodes.get(here.name, here).state)
    for node in nodes.values():
        own = patient.host if here and node.name == here.name else None
        findings += [replace(each, nodes=(node.name,)) async for each in _examine_node(node, own)]
    if patient.redis_url:
        findings.append(await backends.check_redis(patient.redis_url, patient.redis_password_file))
    if patient.otlp_endpoint:
        findings.append(await backends.check_collector(patient.otlp_endpoint))

    unmade = set(get_args(Check)) - {finding.check for finding in findings}
    findings += [Finding(c, "skipped", _NEEDS.get(c, "it needs the cluster")) for c in unmade]
    return collate(findings)


def _deployed(nodes: Iterable[NodeReports]) -> set[str]:
    return {
        name for node in nodes for name in NODE_SERVICES if name not in node.missing + node.unknown
    }


async def _ask_informer(kube: KubeClient, access: Access) -> tuple[list[NodeReports], Finding]:
    try:
        async with connect_informer(kube, direct=not access.context) as informer:
            nodes = from_informer(await informer.nodes())
    except NotDeployedError as error:
        fix = "deploy it to see the whole cluster: kubectl apply -k deploy/services/informer"
        return [], Finding("informer", "warning", str(error), fix)
    except CommandError as error:
        fix = f"see why: kubectl -n {SYSTEM_NAMESPACE} logs deployment/bayplan-informer"
        return [], Finding("informer", "fault", str(error), fix)
    return nodes, Finding("informer", "ok", f"it knows {len(nodes)} node{'s' * (len(nodes) != 1)}")


async def _examine_cluster(kube: KubeClient, deployed: set[str]) -> AsyncIterator[Finding]:
    groups: list[tuple[Sequence[Check], AsyncIterator[Finding]]] = [
        (["dra-api"], cluster.check_dra_api(kube, needed="dra-driver" in deployed)),
        (["crds"], cluster.check_crds(kube)),
        (["rbac"], cluster.check_rbac(kube, deployed)),
        (["redis", "collector"], backends.check_configured_services(kube)),
    ]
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


async def _examine_node(node: NodeReports, own: host.Host | None) -> AsyncIterator[Finding]:
    """`own` is given for the node that this runs on."""
    kubelet = json.loads(node.state.kubelet_config_json or "{}")
    direct: list[Finding] = []
    if own:
        kubelet |= host.policies_on_disk(own)
        deployed = _deployed([node])
        direct = [
            *host.check_kubelet_folders(own),
            host.check_nri_socket(own, needed="orm" in deployed),
            await host.check_cdi(own, needed="dra-driver" in deployed),
        ]
    reported = [
        *reports.check_kubelet_contact(node),
        *reports.check_policies(node, kubelet),
        reports.check_reserved_cpus(node, kubelet),
        *reports.check_enforcement(node),
        *reports.check_services(node),
    ]
    troubled = {each.check for each in (*direct, *reported) if each.level in ("warning", "fault")}
    for finding in (*direct, *reported):
        if finding.level != "ok" or finding.check not in troubled:
            yield finding
