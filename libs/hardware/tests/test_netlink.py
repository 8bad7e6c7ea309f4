"""The kernel's real routes, in a network namespace of their own."""

import shutil
import subprocess
import sys

import pytest

from bayplan.sandbox import toolchain

ISOLATED = ["unshare", "--map-root-user", "--net"]
LINKS = "".join(f"link add name {n} up type veth peer name far-{n}\n" for n in ("one", "two"))
ASK = """
import subprocess, sys
from bayplan.hardware.sources.netlink import default_route_interfaces

subprocess.run([sys.argv[1], "-batch", "-"], input=sys.argv[2].encode(), check=True)
print(*sorted(default_route_interfaces(None)))
"""


@pytest.mark.parametrize(
    ("routes", "uplinks"),
    [
        ("route add 192.0.2.0/24 dev one\nroute add unreachable default", ""),
        ("route add default dev one table 7", "one"),
        ("route add ::/0 via fe80::1 dev one", "one"),
        ("route add ::/0 via fe80::1 dev one\nroute add 0.0.0.0/0 dev two", "one two"),
        ("route add ::/0 nexthop via fe80::1 dev one nexthop via fe80::1 dev two", "one two"),
    ],
)
def test_a_default_route_of_either_family_makes_an_uplink(routes, uplinks):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*ISOLATED, sys.executable, "-c", ASK, toolchain.program("ip"), LINKS + routes]
    assert subprocess.check_output(command, text=True) == f"{uplinks}\n"
