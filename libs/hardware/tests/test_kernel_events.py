"""Real netlink, in a network namespace of its own."""

import shutil
import subprocess
import sys

import pytest

from bayplan.sandbox import toolchain

ISOLATED = ["unshare", "--map-root-user", "--net"]
LISTEN = """
import asyncio, subprocess, sys
from bayplan.hardware.catalog.kernel_events import LINK_SETTLE_SECONDS, kernel_events

async def main():
    heard = asyncio.Queue()
    with kernel_events(heard.put_nowait):
        subprocess.run([sys.argv[1], "-batch", "-"], input=sys.argv[2].encode(), check=True)
        names = {await asyncio.wait_for(heard.get(), 30)}
        await asyncio.sleep(LINK_SETTLE_SECONDS)  # Timers run in order, so the burst's are all due.
    print(sorted(names | {heard.get_nowait() for _ in range(heard.qsize())}))

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("change", "heard"),
    [
        ("link set lo up", [""]),
        ("link add cni0 type bridge\nlink set lo mtu 1500", ["", "cni0"]),
        (
            "link add cni0 up type bridge\nlink add near up master cni0 type veth peer name far",
            ["cni0", "far", "near"],
        ),
        ("link add near type veth peer name far", ["far", "near"]),
    ],
)
def test_a_link_change_is_heard_and_a_pod_networks_is_told_apart(change, heard):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*ISOLATED, sys.executable, "-c", LISTEN, toolchain.program("ip"), change]
    assert subprocess.check_output(command, text=True) == f"{heard}\n"
