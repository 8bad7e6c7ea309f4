"""`bayplan cordon` and `uncordon` against a real API server, as a user who may only patch Nodes."""

import subprocess
import sys

import pytest

from bayplan.cli.nodes.figures import PhysicalDevice
from bayplan.cli.nodes.naming import device_named
from bayplan.common.errors import CommandError
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES, Resource
from bayplan.hardware.device import short_id
from bayplan.hardware.inventory.cordons import Cordon, cordons_in
from bayplan.sandbox.pki import write_kubeconfig

NAME, RBAC = "cordons-by-command", "rbac.authorization.k8s.io"
LONG = f"serial/by-id/usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_{'ab' * 16}-if00-port0"


@pytest.fixture
async def bayplan(api_server, kube, tmp_path):
    named, accounts = {"metadata": {"name": NAME}}, Resource("", "v1", "serviceaccounts")
    account = {"name": NAME, "namespace": "default"}
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "patch"]}
    await kube.create(NODES, named)
    await kube.create(accounts, {"metadata": account})
    await kube.create(Resource(RBAC, "v1", "clusterroles"), named | {"rules": [rule]})
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": NAME},
        "subjects": [{"kind": "ServiceAccount", **account}],
    }
    await kube.create(Resource(RBAC, "v1", "clusterrolebindings"), named | binding)
    issued = await kube.create(accounts, {"metadata": account}, name=NAME, subresource="token")
    user = {"token": issued["status"]["token"]}
    config = write_kubeconfig(
        tmp_path / "k", server=api_server.server, pki=api_server.pki, user=user
    )

    def bayplan(*arguments):
        command = [sys.executable, "-m", "bayplan.cli", *arguments, f"--kubeconfig={config}"]
        return subprocess.run(command, capture_output=True, text=True)

    yield bayplan
    await kube.delete(NODES, NAME)


async def test_cordons_come_and_go_one_at_a_time(bayplan, kube):
    async def cordons():
        node = await kube.get(NODES, NAME, Node)
        return sorted(cordons_in(node.metadata.annotations).values())

    done = bayplan("cordon", NAME, "a.io/vf", "0000:3b:10.0::2", "--reason", 'it says "né"')
    assert (done.returncode, done.stdout) == (0, f"0000:3b:10.0 of a.io/vf on {NAME} is cordoned\n")
    assert "the id are not checked" in done.stderr
    bayplan("cordon", NAME, "a.io/stick", LONG)
    vf, stick = (
        Cordon("a.io/vf", "0000:3b:10.0", 'it says "né"'),
        Cordon("a.io/stick", short_id(LONG)),
    )
    assert await cordons() == [stick, vf]

    assert "back in service" in bayplan("uncordon", NAME, "a.io/stick", stick.id).stdout
    again = bayplan("uncordon", NAME, "a.io/stick", stick.id)
    assert again.returncode == 0
    assert "is not cordoned" in again.stderr
    assert await cordons() == [vf]

    absent = bayplan("cordon", "no-such-node", "a.io/vf", "x")
    assert (absent.returncode, "no node named 'no-such-node'" in absent.stderr) == (1, True)


DEVICES = [
    PhysicalDevice(resource="a.io/x", id=short_id(name), full_id=name, hardware=hardware)
    for name, hardware in {
        "GPU-5f2c11aa": ["pci:0000:3b:00.0", "/dev/nvidia0"],
        "GPU-5f9d22bb": ["pci:0001:3b:00.0", "/dev/nvidia1"],
        LONG: ["/dev/ttyUSB1"],
        "ttyS10": ["/dev/ttyS10"],
    }.items()
]


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (0, ["GPU-5f2", "3B:00.0", "00000000:3B:00.0", "/dev/nvidia0", "nvidia0"]),
        (1, ["0001:3b:00.0", "GPU-5f9d22bb::3"]),
        (2, [LONG, f"/dev/{LONG}", short_id(LONG), "usb-ITead", "/dev/ttyUSB1", "ttyUSB1"]),
        (None, ["ttyS1", "/dev/nvidia", "3b:00.1", ""]),
    ],
)
def test_any_unambiguous_name_finds_the_device(index, names):
    expected = None if index is None else DEVICES[index]
    assert {name: device_named(DEVICES, name) for name in names} == dict.fromkeys(names, expected)


def test_an_ambiguous_name_is_refused_with_the_candidates():
    with pytest.raises(CommandError, match=r"any of a.io/x GPU-5f2c11aa, a.io/x GPU-5f9d22bb$"):
        device_named(DEVICES, "GPU-5f")
