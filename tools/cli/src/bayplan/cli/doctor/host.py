"""Checks of a node's own files and sockets. No I/O: `common.inspection.host` gathers the facts."""

import re
from collections.abc import Iterator, Mapping

from bayplan.cli.doctor.findings import Finding, Level
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.inspection.host import CRIO_KEYS, HostFacts, KubeletFacts, RuntimeFacts

NRI_FIX = (
    'set disable = false under [plugins."io.containerd.nri.v1.nri"] in containerd\'s config, '
    "or enable_nri = true in CRI-O's, and restart the runtime"
)
ORM_PLUGIN = "bayplan-orm"
TOLERATION = "bayplan.dev/starts-without-orm"


def check_kubelet_folders(kubelet: KubeletFacts) -> Iterator[Finding]:
    if not kubelet.in_use:
        fix = (
            f"give --kubelet-dir {kubelet.other_root or 'its --root-dir'}, here and to the services"
        )
        yield Finding("kubelet-folders", "fault", f"kubelet does not use {kubelet.root}", fix)
    elif not kubelet.problems:
        yield Finding("kubelet-folders", "ok", f"kubelet listens in {kubelet.root}")
    for problem in kubelet.problems:
        yield Finding("kubelet-folders", "fault", problem, "restart kubelet, which makes it anew")


def check_nri_socket(facts: HostFacts, node: NodeReports) -> Finding:
    if not facts.nri_error:
        return Finding("nri", "ok", f"the runtime listens on {facts.nri_socket}")
    if node.deployed and "orm" not in node.deployed:
        return Finding("nri", "skipped", "NRI is off, and only the ORM would need it")
    level = _level(node, needed_by="orm")
    return Finding("nri", level, f"{facts.nri_socket}: {facts.nri_error}", NRI_FIX)


def check_cdi(runtime: RuntimeFacts, node: NodeReports) -> Finding:
    level = _level(node, needed_by="dra-driver")
    if runtime.error:
        fix = "start the runtime, or name its socket with --runtime-socket"
        return Finding("cdi", level, runtime.error, fix)
    if not runtime.is_containerd:
        said = f"the runtime at {runtime.socket} does not tell; CRI-O has it on"
        return Finding("cdi", "skipped", said)
    if not runtime.cdi_enabled:
        fix = "set enable_cdi = true in the CRI section of containerd's config (1.7 or later)"
        return Finding("cdi", level, "CDI is off in containerd", f"{fix}, and restart it")
    if not {"/run/cdi", "/var/run/cdi"} & set(runtime.cdi_spec_dirs):
        problem = "containerd does not read /var/run/cdi, where the DRA driver writes"
        fix = "add it to cdi_spec_dirs in containerd's config, and restart it"
        return Finding("cdi", level, problem, fix)
    return Finding("cdi", "ok", "containerd reads CDI specs from /var/run/cdi")


def check_required_plugins(
    facts: HostFacts, node: NodeReports, runtime_version: str, orm_pod: Mapping[str, str] | None
) -> Finding:
    """Whether the runtime holds containers back while the ORM is away, and lets the ORM back in.

    `runtime_version` is the Node's, and `orm_pod` the annotations of the ORM's pod, where known.
    """
    runtime, since, keys = "containerd", (2, 2), {}
    table = 'containerd\'s [plugins."io.containerd.nri.v1.nri".default_validator]'
    if facts.runtime.socket.endswith("crio.sock"):
        runtime, since, table = "CRI-O", (1, 34), "CRI-O's [crio.nri.default_validator]"
        keys = {containerds: own for own, containerds in CRIO_KEYS.items()}

    def found(level: Level, message: str, fix: str = "") -> Finding:
        return Finding("required-plugins", level, message, fix)

    def setting(key: str, value: str) -> str:
        return f"set {keys.get(key, key)} = {value} under {table}"

    if (validator := facts.validator) is None:
        return found("skipped", f"{runtime}'s config was not read; --runtime-config names it")
    if not any(re.fullmatch(f"([0-9]+-)?{ORM_PLUGIN}", n) for n in validator.required_plugins):
        if "orm" not in node.deployed:
            return found("skipped", "no ORM runs")
        return found("skipped", f"{runtime} is not set to wait for the ORM, which is optional")
    if not validator.enable:
        problem = "the ORM is listed as required, but the validator is off"
        return found("warning", problem, setting("enable", "true"))
    version = re.match(r"[a-z-]+://v?([0-9]+)\.([0-9]+)", runtime_version)
    if version and (int(version[1]), int(version[2])) < since:
        problem = f"{runtime_version} ignores required_plugins, so pods can start without the ORM"
        return found("warning", problem, f"upgrade to {runtime} {since[0]}.{since[1]} or later")
    key = validator.tolerate_missing_plugins_annotation
    if not key or (orm_pod.get(key) != "true" if orm_pod is not None else key != TOLERATION):
        problem = f"{runtime} would not start the ORM's own pod while the ORM is away"
        fix = setting("tolerate_missing_plugins_annotation", f'"{TOLERATION}"')
        return found("fault", problem, f"{fix}, and keep that annotation on bayplan's pods")
    if "orm" not in node.deployed:
        problem = f"{runtime} waits for the ORM, which is not here, so containers cannot start"
        return found("fault", problem, f"deploy the ORM, or take it out of {table}")
    return found("ok", f"{runtime} starts no container while the ORM is away")


def _level(node: NodeReports, *, needed_by: str) -> Level:
    return "fault" if needed_by in node.deployed else "warning"
