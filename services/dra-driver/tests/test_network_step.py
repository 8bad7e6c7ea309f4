"""What keeps an interface from being offered. tests/e2e/test_network.py moves real ones."""

import pytest

from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory import load_inventory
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
    ],
)
def test_a_wrong_network_key_is_refused_with_the_fix(tmp_path, keys, complaint):
    (tmp_path / "inventory.json").write_text(inventory_text(NIC | keys))
    with pytest.raises(ConfigError, match=complaint):
        load_inventory(tmp_path / "inventory.json")
