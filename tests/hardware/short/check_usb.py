"""Serial sticks under the kernel's USB stack and udev."""

from hardware.lab import PATIENCE, Sticks, sh
from hardware.plugin import offering, sees

RESOURCE = "example.com/stick"
A, B = "0403-6001-A", "0403-6001-B"


async def heard_from(plugin, id_):
    """What a process reads from the device node that the plugin gives it."""
    # The plugin adds a node that cannot be opened, and that exists only while this stick does.
    [node] = (each for each in (await plugin.allocate(id_)).devices if each.permissions != "m")
    return sh(Sticks.READ.format(node.host_path), timeout=PATIENCE)


async def test_an_id_leads_to_the_same_stick_after_two_have_swapped_their_numbers(sticks):
    before = [sticks.plug("A", 1), sticks.plug("B", 2)]
    async with offering(f"name: {RESOURCE}, usb: {{{Sticks.SELECTOR}, nodes: tty}}") as kubelet:
        plugin = await sees(kubelet, RESOURCE, {A: True, B: True})
        assert [await heard_from(plugin, id_) for id_ in (A, B)] == ["A", "B"]

        sticks.unplug_all()
        await sees(kubelet, RESOURCE, {})
        assert [sticks.plug("B", 3), sticks.plug("A", 4)] == before
        plugin = await sees(kubelet, RESOURCE, {A: True, B: True})
        assert [await heard_from(plugin, id_) for id_ in (A, B)] == ["A", "B"]
