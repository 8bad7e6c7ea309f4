"""What a scan sees of real interfaces: in other namespaces, rebound, renamed and routed through."""

import pytest

from bayplan.hardware.host import Host
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.scan import scan_resource
from hardware.lab import Card, sh
from hardware.plugin import offering, sees
from testkit.devices import inventory_text


@pytest.fixture
def scan(tmp_path):
    def scan(source):
        (file := tmp_path / "inventory.yaml").write_text(inventory_text(f"name: a.io/it, {source}"))
        entry = scan_resource(load_inventory(file).resources[0], Host())
        assert not entry.error
        return {each.id: each for each in entry.devices}

    return scan


def test_a_vf_in_a_namespace_is_busy_and_a_rebind_or_a_remake_shows(pf, scan):
    [vf] = pf.make_vfs(1)
    source = f"pci: {{physicalFunction: {pf.interface}}}"
    free = scan(source)[vf.address]
    sh(f"ip netns add pod; ip link set {vf.interface} netns pod")
    try:
        away = scan(source)[vf.address]
        assert (free.busy, bool(away.busy), away.numbers) == ("", True, free.numbers)
        vf.bind("igbvf")
        rebound = scan(source)[vf.address]
        pf.make_vfs(1)
        remade = scan(source)[vf.address]
        assert len(free.numbers | rebound.numbers | remade.numbers) == 3
    finally:
        sh("ip netns delete pod")


async def test_a_free_vf_is_not_offered_while_its_interface_is_elsewhere(pf):
    away, here = pf.make_vfs(2)
    sh(f"ip netns add other; ip link set {away.interface} netns other")
    async with offering(f"name: a.io/vf, pci: {{physicalFunction: {pf.interface}}}") as kubelet:
        await sees(kubelet, "a.io/vf", {away.address: False, here.address: True})
        sh("ip netns delete other")
        await sees(kubelet, "a.io/vf", {away.address: True, here.address: True})


def test_a_physical_function_is_found_by_an_altname(pf, scan):
    [vf] = pf.make_vfs(1)
    sh(f"ip link property add dev {pf.interface} altname a-long-former-name")
    try:
        assert list(scan("pci: {physicalFunction: a-long-former-name}")) == [vf.address]
    finally:
        sh(f"ip link property del dev {pf.interface} altname a-long-former-name")


def test_every_next_hop_in_every_table_is_an_uplink(pf, scan):
    vfs = pf.make_vfs(3)
    names = [each.interface for each in vfs]
    sh("; ".join(f"ip link set {name} up" for name in names[:2]))
    sh(f"ip route add default table 7 nexthop dev {names[0]} nexthop dev {names[1]}")
    assert list(scan(f"pci: {{physicalFunction: {pf.interface}}}")) == [vfs[2].address]
    assert list(scan(f"net: [{', '.join([pf.interface, *names])}]")) == names[2:]


def test_net_finds_can_cards(scan):
    cards = Card.driven_by("kvaser_pci")
    found = scan("net: can*").values()
    assert {(e.attributes["pciBusID"], e.attributes["kind"], e.fault) for e in found} == {
        (each.address, "can", "") for each in cards
    }
