"""A pod that is not root reads from its stick, before and after a replug."""

import pytest

from hardware.lab import PATIENCE, Sticks, say
from hardware.node import emulated_node, run_pods
from testkit.devices import inventory_text
from testkit.sandbox import pod
from testkit.waiting import wait_for

STICK = f"{Sticks.SELECTOR}, nodes: tty, containerPath: /dev/stick, fileMode: 0666"
INVENTORY = inventory_text(
    f"name: example.com/a, usb: {{{STICK}, serial: A}}",
    f"name: example.com/b, usb: {{{STICK}, serial: B}}, expose: dra",
)
NOBODY = {"runAsUser": 65534, "runAsGroup": 65534, "runAsNonRoot": True}
# As a real program does, it keeps its port open, and exits when the stick is pulled.
READER = f"""
exec 3</dev/stick
echo user $(id -u) heard $({Sticks.READ.format("/dev/stick")}) on $(stat -c %T /dev/stick)
while stty <&3 >/dev/null; do sleep 2; done
"""


@pytest.fixture(scope="module")
def node():
    arguments = {"device-plugin": ["--cdi"]}
    with emulated_node(
        INVENTORY, ["device-plugin", "dra-driver"], service_arguments=arguments
    ) as node:
        yield node


def hears(node, name, minor):
    def said():
        assert node.log_of(name).startswith(f"user 65534 heard {name.upper()} on {minor}\n")
        return True

    wait_for(said, within=3 * PATIENCE)
    say(f"{name} heard its own stick on ttyUSB{minor}")


def test_each_pod_hears_its_own_stick_after_two_have_swapped_their_numbers(node, sticks):
    before = [sticks.plug("A", 1), sticks.plug("B", 2)]
    asking = {"command": READER, "securityContext": NOBODY}
    run_pods(node, *(pod(name, limits={f"example.com/{name}": 1}, **asking) for name in "ab"))
    hears(node, "a", 0)
    hears(node, "b", 1)

    sticks.unplug_all()
    # The kernel frees a number only when its last reader has closed it.
    wait_for(lambda: all(has_ended(node, name) for name in "ab"), within=PATIENCE)
    assert [sticks.plug("B", 3), sticks.plug("A", 4)] == before
    hears(node, "a", 1)
    hears(node, "b", 0)


def has_ended(node, name):
    [status] = node.read_pod(name)["status"]["containerStatuses"]
    return "running" not in status["state"]
