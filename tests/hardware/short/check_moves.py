"""Real cards' interfaces, moved into a network namespace and back as the DRA driver does it."""

import errno
import os
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from bayplan.dra.claims import Ref
from bayplan.dra_driver.steps.network import rdma
from bayplan.dra_driver.steps.network.attachments import Attachment, Attachments
from bayplan.hardware.device import Device
from hardware.lab import PATIENCE, Card, load, sh
from testkit.waiting import wait_for

TAG, SANDBOX = "bp-test", "/run/netns/pod"


@pytest.fixture
def attachments():
    sh("ip netns add pod")
    attachments = Attachments(Path("/run/attachments"), Path("/"))
    yield attachments
    attachments.remove(TAG)
    sh("ip netns delete pod || true")


def move(attachments, card, **in_pod):
    host, parent = attachments.read_host(card.interface)
    names = {"tag": TAG, "claim": Ref("", "", ""), "resource": "", "device": Device(id="")}
    pod = replace(host, up=True, **in_pod)
    attachments.add(Attachment(**names, host=host, pod=pod, parent=parent))
    attachments.attach(TAG, SANDBOX)


def pings(address):
    command = f"ip netns exec pod /guest/busybox ping -c 1 -W 2 {address}"
    return wait_for(lambda: sh(command), within=PATIENCE)


def test_a_vf_carries_packets_also_after_a_rebind_and_comes_back_as_it_was(attachments, pf, peer):
    [vf] = pf.make_vfs(1)
    name = vf.interface
    sh(f"ip link set {name} mtu 1400; ip address add 192.0.2.7/24 dev {name}")
    before = sh(f"ip -brief address show {name}")
    move(attachments, vf, name="net1", mtu=1300)
    assert not vf.interface
    assert pings(peer)

    vf.bind("igbvf")
    attachments.attach(TAG, SANDBOX)
    assert "mtu 1300" in sh("ip -n pod link show net1")
    assert pings(peer)

    sh("ip netns delete pod")
    attachments.remove(TAG)
    assert sh(f"ip -brief address show {name}") == before
    assert "mtu 1400" in (link := sh(f"ip link show {name}"))
    assert TAG not in link


def test_a_can_card_gets_its_bit_rate_and_gives_it_back(attachments):
    near, far = Card.driven_by("kvaser_pci")
    name = near.interface
    sh(f"ip link set {name} type can bitrate 125000")
    sh(f"ip link set {far.interface} up type can bitrate 500000")
    move(attachments, near, name="bus", bitrate=500_000)
    assert "bitrate 500000" in sh("ip -n pod -details link show bus")
    send = "import socket as s; c = s.socket(s.AF_CAN, s.SOCK_RAW, s.CAN_RAW); c.bind(('bus',))"
    sh(f'ip netns exec pod {sys.executable} -S -c "{send}; c.send(bytes(16))"')
    received = far.sysfs / "net" / far.interface / "statistics/rx_packets"
    wait_for(lambda: int(received.read_text()), within=PATIENCE)

    attachments.remove(TAG)
    assert "bitrate 125000" in sh(f"ip -details link show {name}")
    sh(f"ip link set {far.interface} down")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exclusive", "shared"])
def test_the_kernel_understands_the_request_to_move_an_rdma_device(mode):
    """Soft RoCE is the only RDMA here, and its driver cannot move. That must not fail a pod."""
    load("crc32_generic", "rdma_rxe")
    wait_for(lambda: sh(f"rdma system set netns {mode}; echo set"))  # Once old namespaces end.
    sh("ip netns add pod; ip link add roce type veth; rdma link add soft type rxe netdev roce")
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EINVAL)), open(os.devnull) as other:
            rdma.move("soft", other.fileno())
        with open(SANDBOX) as namespace:
            rdma.move("soft", namespace.fileno())
        assert "soft" in sh("rdma dev show")
        assert ("soft" in sh("ip netns exec pod rdma dev show")) == (mode == "shared")
    finally:
        sh("rdma link delete soft; ip link delete roce; ip netns delete pod")
