"""Checks of what a node reports about itself. They work from anywhere. No I/O."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from bayplan.cli.access import SYSTEM_NAMESPACE
from bayplan.cli.doctor.findings import Finding
from bayplan.cli.doctor.host import NRI_FIX
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.quantity import parse_quantity
from bayplan.common.reports.view import FRESH, NODE_SERVICES, STALE

KubeletConfig = Mapping[str, Any]


def check_services(node: NodeReports) -> Iterator[Finding]:
    found = list(_service_troubles(node))
    running = [name for name in NODE_SERVICES if node.view(name).freshness == FRESH]
    if running and not found:
        found.append(Finding("services", "ok", f"reports are fresh: {', '.join(running)}"))
    yield from found


def _service_troubles(node: NodeReports) -> Iterator[Finding]:
    for name in NODE_SERVICES:
        if node.view(name).freshness == STALE:
            fix = f"see why: kubectl -n {SYSTEM_NAMESPACE} logs daemonset/bayplan-{name}"
            yield Finding("services", "fault", f"{name} has stopped reporting", fix)
    inventory_errors = {
        node.report("device-plugin").devices.inventory_error,
        node.report("dra-driver").claims.inventory_error,
    }
    for error in sorted(inventory_errors - {""}):
        fix = "correct the file; the last good inventory stays in force until then"
        yield Finding("services", "fault", f"the inventory was refused: {error}", fix)
    for problem in node.report("dra-driver").claims.problems:
        fix = "see the DRA driver's log and manual"
        yield Finding("services", "fault", f"the DRA driver: {problem}", fix)
    for warning in node.report("orm").placements.warnings:
        yield Finding("services", "warning", f"the ORM: {warning}", "see the ORM's log and manual")
    if sick := sorted({device.resource for device in node.holdings.devices if not device.healthy}):
        problem = f"some devices are unhealthy: {', '.join(sick)}"
        yield Finding("services", "warning", problem, "`bayplan status NODE` gives each reason")
    if node.state.kubelet_error:
        problem = f"it cannot poll kubelet: {node.state.kubelet_error}"
        fix = "check its --kubelet-* flags; before Kubernetes 1.33 it also needs nodes/proxy"
        yield Finding("informer", "warning", problem, fix)


def check_kubelet_contact(node: NodeReports) -> Iterator[Finding]:
    contact = node.holdings.sources.get("kubelet")
    if contact == STALE:
        fix = "start kubelet, or give the services its --root-dir as --kubelet-dir"
        yield Finding("kubelet-folders", "fault", "podresources cannot reach kubelet", fix)
    elif contact == FRESH:
        yield Finding("kubelet-folders", "ok", "podresources reaches kubelet")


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
    orm = node.report("orm").placements
    if orm.mode in ("", "observe"):
        return Finding("reserved-cpus", "skipped", "no ORM gives out CPUs")
    if "reservedSystemCPUs" not in kubelet and not node.state.allocatable:
        return Finding("reserved-cpus", "skipped", "only the informer knows what kubelet reserves")
    kubelets = parse_cpulist(kubelet.get("reservedSystemCPUs", ""))
    if exposed := kubelets & set(orm.allocatable_cpus):
        problem = f"the ORM may give out CPUs {format_cpulist(exposed)}, which kubelet reserves"
        wanted = format_cpulist(kubelets | set(orm.reserved_cpus))
        fix = f'set placement.reservedCpus: "{wanted}" in the inventory'
        return Finding("reserved-cpus", "fault", problem, fix)
    promised = math.floor(parse_quantity(node.state.allocatable.get("cpu", 0)))
    if promised > len(orm.allocatable_cpus):
        problem = (
            f"the scheduler counts {promised} CPUs and the ORM has {len(orm.allocatable_cpus)} to "
            "give out, so a pod can be scheduled and then refused"
        )
        kept = {cpu.id for cpu in orm.machine.cpus} - set(orm.allocatable_cpus)
        fix = f'set reservedSystemCPUs: "{format_cpulist(kept)}" in kubelet\'s configuration'
        return Finding("reserved-cpus", "warning", problem, fix)
    return Finding("reserved-cpus", "ok", "kubelet and the ORM agree")


def check_enforcement(node: NodeReports) -> Iterator[Finding]:
    orm = node.report("orm").placements
    if orm.enforcement == "nri":
        yield Finding("nri", "ok", "the ORM is connected to the runtime")
    elif orm.mode not in ("", "observe"):
        problem = "the ORM has no NRI connection: containers start unpinned, and none is refused"
        yield Finding("nri", "fault", problem, NRI_FIX)
