"""Pairs of veths, whose near ends the DRA driver moves into pods. None may be lost or altered."""

from contextlib import suppress

from bayplan.sandbox.errors import SandboxError
from testkit.veths import Veths

NUMBERS = range(2)
RESOURCE = """\
  - name: example.com/wired
    expose: dra
    net: {name: lent*}
    network: {interface: net1, mtu: 1300}
"""


def make(node):
    """As at boot. The first node's network outlives it, so what is left of them goes first."""
    veths = Veths(node)
    for number in NUMBERS:
        with suppress(SandboxError):
            veths.ip(f"link delete far{number}")
    veths.make(*NUMBERS)


def states(node):
    return {name: Veths(node).state(name) for name in (f"lent{number}" for number in NUMBERS)}
