"""Checks of what a node reports about itself. They work from anywhere. No I/O."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bayplan.cli.cluster.overview import Overview
from bayplan.cli.doctor.findings import Check, Finding, Level
from bayplan.cli.doctor.host import NRI_FIX
from bayplan.cli.nodes.attention import OF_THE_CLUSTER, Item, needing_attention, uncordon_command
from bayplan.cli.nodes.installation import NAME_LABEL
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.quantity import parse_quantity
from bayplan.common.reports.view import FRESH, NODE_SERVICES

KubeletConfig = Mapping[str, Any]
_FAULTS = ("node-not-ready", "report-stale", "inventory-refused", "pod-not-enforced")
_FIXES = {
    "node-not-ready": "bring the node back, or delete it; `kubectl describe node` says more",
    "inventory-refused": "correct the file; the last good inventory stays in force until then",
    "device-lost": "plug it in again, or delete the pod so that it gets another",
    "device-unhealthy": "remove that cause; `bayplan cordon` keeps new pods off it meanwhile",
    "devices-missing": "check the hardware, or lower `expect`; `bayplan discover --node` lists it",
    "dead-device-node": "delete the pod, or let `onLoss: {action: evict}` do that",
    "limit-not-enforced": "mend that cause, or remove `shares` if its pods must be kept apart",
    "locality-unknown": "check the firmware's or the hypervisor's NUMA settings",
    "device-tainted": "delete that DeviceTaintRule when the device may be used again",
    "pod-failed": "delete the pod; with `expose: dra`, pods wait for their device instead",
    "eviction-blocked": "remove that obstacle, or delete the pod yourself",
}
_SOURCES: dict[str, tuple[Check, str]] = {
    "kubelet": (
        "kubelet-folders",
        "start kubelet, or give the services its --root-dir as --kubelet-dir",
    ),
    "informer": ("redis", "add Redis to your install, or get the right to port-forward"),
}


def check_attention(node: NodeReports, namespace: str) -> Iterator[Finding]:
    """The list that `status` begins with, each item with its fix, and then each check's ok."""
    yield from (_finding(item, namespace) for item in needing_attention([node]))
    if node.ready:
        yield Finding("nodes", "ok", "Ready")
    if node.fresh and node.ready is not False:
        yield Finding("services", "ok", f"reports are fresh: {', '.join(node.fresh)}")
        yield Finding("pods", "ok", "no pod needs attention")


def check_cluster_attention(overview: Overview, namespace: str) -> Iterator[Finding]:
    """The items of `status` that no node reports."""
    for item in overview.attention:
        if item.kind in OF_THE_CLUSTER:
            yield replace(_finding(item, namespace), nodes=(item.node,) * bool(item.node))


def _finding(item: Item, namespace: str) -> Finding:
    check: Check = "pods" if item.pod else "nodes" if item.kind == "node-not-ready" else "services"
    fix = _fix(item, namespace)
    if item.kind == "report-stale" and item.service not in NODE_SERVICES:
        check, fix = _SOURCES.get(item.service, (check, "check the node's way to the API server"))
    # The ORM also warns of settings, with which pods still start.
    degraded = item.kind == "service-degraded" and item.service != "orm"
    level: Level = "fault" if degraded or item.kind in _FAULTS else "warning"
    return Finding(check, level, item.sentence, fix, kind=item.kind)


def _fix(item: Item, namespace: str) -> str:
    if item.kind in _FIXES:
        return _FIXES[item.kind]
    if item.kind == "device-cordoned":
        return f"when it is mended: {uncordon_command(item.node, item.resource, item.id)}"
    if item.pod:
        pod_namespace, _, pod = item.pod.partition("/")
        return f"see why: bayplan explain {pod} -n {pod_namespace}"
    # Of a DaemonSet, kubectl would show the log of one pod, and prefer a healthy one.
    return f"see why: kubectl -n {namespace} logs --prefix -l {NAME_LABEL}=bayplan-{item.service}"


def check_kubelet_contact(node: NodeReports) -> Iterator[Finding]:
    """A lack of contact is on the attention list."""
    if node.holdings.sources.get("kubelet") == FRESH:
        yield Finding("kubelet-folders", "ok", "podresources reaches kubelet")
    elif node.kubelet:
        yield Finding("kubelet-folders", "ok", "kubelet says who holds devices")
    if node.state.kubelet_error:
        problem = f"it cannot poll kubelet: {node.state.kubelet_error}"
        fix = "check that kubelet runs and that the API server reaches it, as for `kubectl logs`"
        yield Finding("informer", "warning", problem, fix)


def check_policies(node: NodeReports, kubelet: KubeletConfig) -> Iterator[Finding]:
    if not kubelet:
        yield Finding("kubelet-policies", "skipped", "kubelet's configuration cannot be read")
        return
    found = []
    for manager, off in (("cpu", "none"), ("memory", "None")):
        key = f"{manager}ManagerPolicy"
        if kubelet.get(key, off).lower() != "none" and node.view("orm").report:
            problem = f"kubelet's {key} is {kubelet[key]}, so the ORM can only observe"
            fix = (
                f"drain the node, set {key}: {off}, delete kubelet's {manager}_manager_state and "
                "restart it; or run no ORM on this node"
            )
            found.append(Finding("kubelet-policies", "fault", problem, fix))
    devices = node.holdings.devices
    spread = {
        (d.resource, d.numa_node) for d in devices if d.HasField("numa_node") and not d.driver
    }
    if len({numa for _, numa in spread}) > 1 and kubelet.get("topologyManagerPolicy") == "none":
        problem = "kubelet may give one container devices from different NUMA nodes"
        fix = "set topologyManagerPolicy: best-effort in kubelet's configuration"
        found.append(Finding("kubelet-policies", "warning", problem, fix))
    yield from found or [Finding("kubelet-policies", "ok", "nothing conflicts with bayplan")]


def check_reserved_cpus(node: NodeReports, kubelet: KubeletConfig) -> Finding:
    orm = node.orm
    if orm.mode in ("", "observe"):
        return Finding("reserved-cpus", "skipped", "no ORM gives out CPUs")
    if "reservedSystemCPUs" not in kubelet and not node.state.allocatable:
        return Finding("reserved-cpus", "skipped", "what kubelet reserves cannot be read")
    kubelets = parse_cpulist(kubelet.get("reservedSystemCPUs", ""))
    if exposed := kubelets & set(orm.allocatable_cpus):
        problem = f"the ORM may give out CPUs {format_cpulist(exposed)}, which kubelet reserves"
        wanted = format_cpulist(kubelets | set(orm.reserved_cpus))
        fix = f'set placement.reservedCpus: "{wanted}" in the inventory'
        return Finding("reserved-cpus", "fault", problem, fix)
    promised = math.floor(parse_quantity(node.state.allocatable.get("cpu", 0)))
    # In mode claims the scheduler counts the ORM's own figures.
    if promised > len(orm.allocatable_cpus) and orm.mode != "claims":
        problem = (
            f"the scheduler counts {promised} CPUs and the ORM has {len(orm.allocatable_cpus)} to "
            "give out, so a pod can be scheduled and then refused"
        )
        kept = {cpu.id for cpu in orm.machine.cpus} - set(orm.allocatable_cpus)
        fix = f'set reservedSystemCPUs: "{format_cpulist(kept)}" in kubelet\'s configuration'
        if orm.mode == "annotated" and not orm.pods:
            unused = f"no pod asks for exclusive CPUs yet; before one does, {fix}"
            return Finding("reserved-cpus", "skipped", unused)
        return Finding("reserved-cpus", "warning", problem, fix)
    return Finding("reserved-cpus", "ok", "kubelet and the ORM agree")


def check_enforcement(node: NodeReports, *, nri_listens: bool) -> Iterator[Finding]:
    """`nri_listens` says that the runtime's socket was seen to accept a connection."""
    orm = node.orm
    if orm.enforcement == "nri":
        yield Finding("nri", "ok", "the ORM is connected to the runtime")
    elif orm.mode not in ("", "observe") and node.view("orm").freshness == FRESH:
        problem = "the ORM has no NRI connection: containers start unpinned, and none is refused"
        if nri_listens:
            fix = "NRI is on, so its settings are not the cause; read the ORM's log"
        else:
            fix = f"if NRI is off, which --node tells, {NRI_FIX}; otherwise read the ORM's log"
        yield Finding("nri", "fault", problem, fix)
