"""From cards with no VFs to pods that use them, and again after a reboot.

The tests share a node, and the first pod is the one of docs/walkthrough-vf.md.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.files import write_atomically
from bayplan.sandbox import toolchain
from bayplan.sandbox.options import IMAGE
from hardware.lab import PATIENCE, Card, load, say, sh
from hardware.machine import NODE_CPUS
from hardware.node import emulated_node, run_pods
from testkit.checkout import ROOT, mount_python
from testkit.sandbox import pod
from testkit.waiting import wait_for
from testkit.walkthrough import blocks_of, is_shown

(_, DESCRIBE), *STEPS = blocks_of("walkthrough-vf.md")
OTHERS = """
  - name: example.com/vfio
    expose: dra
    pci: {physicalFunction: ens1f1, vfs: 1, bind: vfio-pci, uid: 107, gid: 107, linkHealth: false}
  - name: example.com/can
    expose: dra
    net: {name: can*}
    network: {interface: can0, bitrate: 500000}
"""
TEMPLATE = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: vf}
spec: {spec: {devices: {requests: [{name: vf, exactly: {deviceClassName: vf.example.com}}]}}}
"""
CAN = """
import socket, time
bus = socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW)
bus.bind(("can0",))
bus.settimeout(2)
while True:
    bus.send(bytes([1, 0, 0, 0, 8, 0, 0, 0]) + socket.gethostname().encode().ljust(8))
    try:
        print("heard", bus.recv(16)[8:].decode().strip(), flush=True)
        time.sleep(2)
    except TimeoutError:
        pass
"""


def power_up_the_cards():
    """As at boot: drivers that know of no VFs, and names that the host's own rules would give."""
    for card in Card.driven_by("igb"):
        card.make_vfs(0)
    sh("modprobe --remove igb kvaser_pci")
    load("igbvf", "vfio_pci", "vfio_iommu_type1", "kvaser_pci", "can_raw")
    for number, card in enumerate(Card.driven_by("igb")):
        sh(f"ip link set {card.interface} name ens1f{number}")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    sh(DESCRIBE, cwd=(folder := tmp_path_factory.mktemp("walkthrough")))
    power_up_the_cards()
    inventory = (folder / "inventory.yaml").read_text() + OTHERS.lstrip("\n")
    patient = {"orm": ["--handler-budget=15", "--reconcile-period=10"]}
    with emulated_node(inventory, ["dra-driver", "orm"], service_arguments=patient) as node:
        node.apply((ROOT / "deploy/base/network/rbac.yaml").read_text())
        yield node


def can_pod(name):
    """Busybox cannot speak CAN, so it is given the host's Python."""
    manifest = pod(name, limits={"example.com/can": 1})
    manifest["spec"]["containers"][0]["command"] = [sys.executable, "-S", "-c", CAN]
    mount_python(manifest["spec"])
    return manifest


def interrupts_by_cpu(address):
    numbers = {each.name for each in Card(address).sysfs.glob("msi_irqs/*")}
    rows = [line.split() for line in Path("/proc/interrupts").read_text().splitlines()]
    own = [row[1:9] for row in rows if row[0].rstrip(":") in numbers]
    return [sum(int(row[cpu]) for row in own) for cpu in range(8)]


def check_the_vf(node, peer):
    cpus = node.pod_exec("router", "grep Cpus_allowed_list /proc/self/status")
    cpus = parse_cpulist(cpus.split()[1])
    assert len(cpus) == 2
    assert cpus <= NODE_CPUS[1]
    address = node.pod_exec("router", "echo $PCIDEVICE_EXAMPLE_COM_VF")

    def steered():
        before = interrupts_by_cpu(address)
        node.pod_exec("router", f"ping -c 5 -w 60 {peer}")
        risen = {cpu for cpu, count in enumerate(interrupts_by_cpu(address)) if count > before[cpu]}
        assert risen
        assert risen <= cpus
        return risen

    risen = wait_for(steered, within=PATIENCE)
    say(f"The pod has CPUs {set(cpus)}, and its VF's interrupts rose on {risen}")


def check_vfio(node):
    script = "id -u; exec 3<>$(ls /dev/vfio/[0-9]*); cat /var/run/kubernetes.io/*/*/*/*/*.json"
    user, metadata = node.pod_exec("vm", f"set -e; {script}").split("\n", 1)
    [device] = json.loads(metadata)["requests"][0]["devices"]
    [vf] = Card.driven_by("igb")[1].vfs
    assert user == "107"
    assert device["attributes"]["resource.kubernetes.io/pciBusID"] == {"string": vf.address}


def check_can(node):
    for name, other in (("left", "right"), ("right", "left")):
        wait_for(lambda: f"heard {other}" in node.log_of(name), within=PATIENCE)  # noqa: B023


def test_an_aligned_pod_pings_through_its_vf_and_has_its_interrupts(node, peer):
    printed = ""
    for kind, block in STEPS:
        if kind == "sh":
            say(printed := node.run(["env", f"IMAGE={IMAGE}", "sh", "-ec", block]))
        else:
            assert [line for line in block.splitlines() if not is_shown(line, printed)] == []
    check_the_vf(node, peer)


def test_user_107_opens_its_vfio_group_and_finds_its_metadata(node):
    user = {"runAsUser": 107, "runAsGroup": 107}
    run_pods(node, pod("vm", limits={"example.com/vfio": 1}, securityContext=user))
    check_vfio(node)


def test_two_pods_exchange_can_frames(node):
    run_pods(node, can_pod("left"), can_pod("right"))
    check_can(node)


def test_all_of_it_works_again_after_a_reboot(node, peer):
    def containers():
        pods = node.cluster.read("/api/v1/namespaces/default/pods")["items"]
        statuses = [each["status"]["containerStatuses"][0] for each in pods]
        return {each["containerID"] for each in statuses if "running" in each["state"]}

    before = containers()
    assert len(before) == 4
    node.reboot(meanwhile=power_up_the_cards)
    wait_for(lambda: len(containers() - before) == 4, within=4 * PATIENCE)
    check_the_vf(node, peer)
    check_vfio(node)
    check_can(node)


@pytest.mark.skipif(not shutil.which("multus"), reason="multus is not on PATH")
@pytest.mark.parametrize("how", ["limits", "template"])
def test_multus_attaches_a_claimed_vf(node, peer, multus, how):
    address = f"192.0.2.{140 + (how == 'template')}/24"
    addresses = {"type": "static", "addresses": [{"address": address}]}
    config = {"cniVersion": "0.4.0", "name": how, "type": "host-device", "ipam": addresses}
    chosen = {"k8s.v1.cni.cncf.io/resourceName": "example.com/vf"}
    definition = {
        "apiVersion": "k8s.cni.cncf.io/v1",
        "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": how, "annotations": chosen},
        "spec": {"config": json.dumps(config)},
    }
    node.apply(definition)
    manifest = pod(how, annotations={"k8s.v1.cni.cncf.io/networks": how})
    resources = manifest["spec"]["containers"][0]["resources"]
    if how == "limits":
        resources["limits"] = {"example.com/vf": 1}
    else:
        node.apply(TEMPLATE)
        manifest["spec"]["resourceClaims"] = [{"name": "vf", "resourceClaimTemplateName": "vf"}]
        resources["claims"] = [{"name": "vf"}]
    run_pods(node, manifest)
    node.pod_exec(how, f'test -z "$BAYPLAN_INTERFACES" && ping -I net1 -c 1 -w 60 {peer}')
    told = node.read_pod(how)["metadata"]["annotations"]["k8s.v1.cni.cncf.io/network-status"]
    assert json.loads(told)[1]["device-info"]["pci"] == {
        "pci-address": node.pod_exec(how, "echo $PCIDEVICE_EXAMPLE_COM_VF"),
        "pf-pci-address": Card.driven_by("igb")[0].address,
    }


@pytest.fixture(scope="module")
def multus(node):
    """As a thin plugin, in front of the sandbox's own network. bayplan then moves no VF itself."""
    node.delete_pods("router", "vm", "left", "right")
    node.inventory.write_text(re.sub(r" *network: .*net1.*\n", "", node.inventory.read_text()))
    wait_for(lambda: "the inventory was reloaded" in node.logs("dra-driver"), within=PATIENCE)
    kind, plural = "NetworkAttachmentDefinition", "network-attachment-definitions"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": anything},
    }
    spec = {"group": "k8s.cni.cncf.io", "scope": "Namespaced", "versions": [version]}
    node.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.k8s.cni.cncf.io"},
            "spec": spec | {"names": {"kind": kind, "plural": plural}},
        }
    )
    node.kubectl("wait", "--for=condition=Established", "--timeout=3m", "crd", "--all")
    (node.home / "cni/bin/multus").symlink_to(shutil.which("multus"))
    for name in ("host-device", "static"):
        (node.home / "cni/bin" / name).symlink_to(toolchain.program("bridge").with_name(name))
    own = json.loads((node.home / "cni/sandbox.conflist").read_text())
    config = {"cniVersion": "0.4.0", "name": "multus", "type": "multus", "delegates": [own]}
    config["kubeconfig"] = node.environment["KUBECONFIG"]
    write_atomically(node.home / "cni/00-multus.conf", json.dumps(config).encode())
