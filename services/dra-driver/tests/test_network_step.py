"""What keeps an interface from being offered. tests/e2e/test_network.py moves real ones."""

import subprocess
import sys

import pytest

from bayplan.common.errors import ConfigError
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.steps.network.attachments import Attachment, Attachments
from bayplan.dra_driver.steps.network.links import Link
from bayplan.dra_driver.steps.network.step import give_all_back
from bayplan.hardware.device import Device
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.network import Network
from testkit.devices import Sysroot
from testkit.dra import SERIAL, inventory_text, serial
from testkit.waiting import eventually

CAPABILITIES = "bayplan.dra_driver.steps.network.step._has_capabilities"
NIC = {"name": "example.com/nic", "pci": {"vendor": "8086"}, "network": {}}


@pytest.mark.parametrize(
    ("rights", "nri", "driver", "reason"),
    [
        (False, True, "ice", "needs the network component"),
        (True, False, "ice", "needs NRI"),
        (True, True, "vfio-pci", "0000:3b:00.0 has no network interface to move"),
    ],
)
async def test_what_cannot_be_moved_is_not_offered(rig, monkeypatch, rights, nri, driver, reason):
    machine = Sysroot(rig.folder / "host")
    machine.pci("0000:3b:00.0", driver=driver, vendor="0x8086")
    if nri:
        machine.touch("/run/nri/nri.sock")
    monkeypatch.setattr(CAPABILITIES, lambda *_: rights)
    rig.offer(NIC, SERIAL)

    async def says_why():
        return any(reason in each.message for each in (await rig.whole_report()).attention)

    async with rig.driver():
        await rig.until_published(serial(0), serial(1))
        await eventually(says_why)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"expose": "device-plugin"}, "add expose: dra"),
        ({"replicas": 2}, "an interface can be in only one pod"),
        ({"network": {"interface": "eth0"}}, "a pod has eth0 already"),
        ({"network": {"interface": "a/b"}}, "must be a letter"),
        ({"network": {"allowedAddresses": "192.0.2.5/24"}}, "is not a range of addresses"),
        ({"network": {"mtu": 100_000}}, "mtu must be at most 65,535"),
        ({"network": {"mtu": 10}}, "mtu must be at least 16"),
        ({"pci": {"address": "0000:3b:00.0", "bind": "vfio-pci"}}, "vfio-pci has no interface"),
    ],
)
def test_a_wrong_network_key_is_refused_with_the_fix(tmp_path, keys, complaint):
    (tmp_path / "inventory.json").write_text(inventory_text(NIC | keys))
    with pytest.raises(ConfigError, match=complaint):
        load_inventory(tmp_path / "inventory.json")


def test_a_card_whose_vf_is_the_uplink_is_not_moved(tmp_path):
    machine = Sysroot(tmp_path)
    for address, name, parent in (("00.0", "pf", ""), ("10.0", "vf", "0000:3b:00.0")):
        folder = machine.pci(f"0000:3b:{address}", physfn=parent, net={name: "up"})
        machine.link(f"{folder}/net/{name}/device", folder)
    attachments = Attachments(tmp_path / "run", tmp_path, tmp_path / "state")
    assert not attachments._use_on_host("pf")
    machine.default_route("vf")
    for _ in range(2):
        assert "pf has the VF vf, which carries the node's def" in attachments._use_on_host("pf")
        machine.default_route()  # As while its lease is renewed.


def test_cleanup_goes_on_past_an_interface_that_cannot_be_given_back(tmp_path, monkeypatch):
    def give_back(self, attachment):
        if attachment.host.name != "eth2":
            raise RefusedError("its name is taken")

    monkeypatch.setattr(Attachments, "_give_back", give_back)
    settings = Settings(node_name="n", run_dir=tmp_path, state_dir=tmp_path, sysroot=tmp_path)
    attachments = Attachments(tmp_path / "network" / settings.driver_name, tmp_path)
    for name in ("eth1", "eth2", "eth3"):
        link = Link(name=name, index=1, mtu=1500, up=True)
        of_claim = {"claim": Ref("default", name, name), "resource": "example.com/nic"}
        attachments.add(
            Attachment(tag=f"bp-{name}", device=Device(id=name), host=link, pod=link, **of_claim)
        )
    assert sorted(give_all_back(settings)) == [
        f"cannot give {name} back: its name is taken" for name in ("eth1", "eth3")
    ]
    assert {each.host.name for each in attachments.all()} == {"eth1", "eth3"}


def test_the_driver_starts_without_pyroute2():
    script = "import sys, bayplan.dra_driver.service; sys.exit('pyroute2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_network_key_with_nothing_after_it_takes_every_default(tmp_path):
    (tmp_path / "inventory.json").write_text(inventory_text(NIC | {"network": None}))
    [resource] = load_inventory(tmp_path / "inventory.json").resources
    assert resource.network == Network()
