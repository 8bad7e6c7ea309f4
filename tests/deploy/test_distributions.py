"""`doctor --node` on machines that are laid out as k0s and MicroK8s lay them out."""

import re
import socket
from contextlib import ExitStack

import msgspec
import pytest

from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.cli.doctor import host, visit
from bayplan.cli.nodes.installation import ServicePod
from bayplan.common.flags import parse_flags
from bayplan.common.inspection.host import HostPaths, examine_host
from bayplan.common.rpc.server import serve_unix
from bayplan.wire import cri_v1_pb2 as cri
from testkit.holdings import node_reports, placements
from testkit.manifests import DEPLOY, copy_of_deploy, pod_specs, render, write_overlay

SNAP = "var/snap/microk8s/common"
ROOTS = {"k0s": "var/lib/k0s/kubelet", "microk8s": f"{SNAP}/var/lib/kubelet"}
RUNTIMES = {"k0s": "run/k0s/containerd.sock", "microk8s": f"{SNAP}/run/containerd.sock"}


@pytest.fixture
def listen(short_tmp):
    with ExitStack() as stack:

        def listen(path):
            (short_tmp / path).parent.mkdir(parents=True, exist_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(short_tmp / path))
            listener.listen()

        yield listen


def lay_out(distribution, machine, listen):
    root = ROOTS[distribution]
    listen(f"{root}/pod-resources/kubelet.sock")
    (machine / root / "plugins_registry").mkdir()
    if distribution == "k0s":
        listen("var/lib/kubelet/device-plugins/kubelet.sock")
    else:
        listen(f"{root}/device-plugins/kubelet.sock")
        (machine / "var/lib").mkdir()
        (machine / "var/lib/kubelet").symlink_to(f"/{root}")


class Containerd:
    async def Status(self, request, context):
        config = '{"containerd": {}, "enableCDI": true, "cdiSpecDirs": ["/var/run/cdi"]}'
        return cri.StatusResponse(info={"config": config})


@pytest.mark.parametrize(
    ("distribution", "components"), [("k0s", ["k0s"]), ("microk8s", ["microk8s"]), ("microk8s", [])]
)
async def test_a_sound_node_has_no_fault(distribution, components, short_tmp, tmp_path, listen):
    """Docker's containerd, which serves no CRI, runs there too."""
    lay_out(distribution, short_tmp, listen)
    (runtime := short_tmp / RUNTIMES[distribution]).parent.mkdir(parents=True)
    (dockers := short_tmp / "run/containerd/containerd.sock").parent.mkdir(parents=True)
    deploy = copy_of_deploy(tmp_path)
    overlay = write_overlay(deploy, "x", resources=["overlays/full"], components=components)
    services = {cri.DESCRIPTOR.services_by_name["RuntimeService"]: Containerd()}
    async with serve_unix(runtime, services), serve_unix(dockers, {}):
        for service in ("device-plugin", "dra-driver", "orm", "podresources"):
            spec = pod_specs(render(overlay))[f"bayplan-{service}"]
            beside = msgspec.convert({"metadata": {}, "spec": spec}, ServicePod)
            [container] = visit.visiting_pod(beside, HostPaths())["spec"]["containers"]
            flags = [f.replace("/bayplan-host", str(short_tmp)) for f in container["args"][2:]]
            facts = await examine_host(parse_flags(HostPaths, flags, program="examine-host"))
            findings = [*host.check_kubelet_folders(facts.kubelet)]
            findings.append(host.check_cdi(facts.runtime, node_reports(claims=ClaimsReport())))
            assert [each for each in findings if each.level != "ok"] == [], service


async def test_k0s_without_its_component_is_told_of_the_folder(short_tmp, listen):
    lay_out("k0s", short_tmp, listen)
    facts = await examine_host(
        HostPaths(kubelet_dir=short_tmp / "var/lib/kubelet", sysroot=short_tmp)
    )
    [finding] = host.check_kubelet_folders(facts.kubelet)
    assert f"--kubelet-dir {short_tmp}/{ROOTS['k0s']}" in finding.fix


@pytest.mark.parametrize(("version", "level"), [("1.34.0", "ok"), ("1.33.5", "warning")])
async def test_cri_o_can_be_set_to_wait_for_the_orm(version, level, short_tmp):
    (short_tmp / "run/crio").mkdir(parents=True)
    (folder := short_tmp / "etc/crio/crio.conf.d").mkdir(parents=True)
    manual = (DEPLOY.parent / "docs/orm.md").read_text()
    (folder / "20-bayplan.conf").write_text(re.search(r"\[crio\.nri[^`]*", manual)[0])
    async with serve_unix(short_tmp / "run/crio/crio.sock", {}):
        facts = await examine_host(HostPaths(kubelet_dir=short_tmp, sysroot=short_tmp))
    node = node_reports(placements=placements())
    found = host.check_required_plugins(facts, node, f"cri-o://{version}", None)
    assert found.level == level
    assert "containerd" not in found.message + found.fix
