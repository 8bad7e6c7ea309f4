"""Real netlink, in a network namespace of its own."""

import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]
RAISE_A_LINK = """
import asyncio, fcntl, socket, struct
from bayplan.hardware.catalog.kernel_events import kernel_events

async def main():
    heard, SIOCSIFFLAGS, IFF_UP = asyncio.Event(), 0x8914, 1
    with kernel_events(heard.set), socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        await asyncio.wait_for(heard.wait(), 30)
    print("heard")

asyncio.run(main())
"""


def test_a_link_change_is_heard():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    output = subprocess.check_output([*ISOLATED, sys.executable, "-c", RAISE_A_LINK], text=True)
    assert output == "heard\n"
