"""Made-up USB sticks, plugged in as the kernel and udev would.

A stick gets the lowest free device number, as /dev/chaos/ttyN, a raw USB node that no plug has had
before, and a link by its own name in /dev/chaos/by-id. A container that has a number reaches
whichever stick has that number now.
"""

import itertools
import os
import shutil
import stat
import time

LOCAL_MAJOR, RAW_MAJOR = 240, 241  # Set aside for local use, so no driver is behind these nodes.
RESOURCES = ("plugged", "claimed")
EACH = 3
STRANGER = "stranger"
"""A stick that is in no inventory."""
TWIN = "-twin"
"""Ends the name of a stick that has the same link as another."""
SYSFS = {"/dev/chaos/sys/char": "/sys/dev/char", "/dev/chaos/sys/bus": "/sys/devices/virtual/misc"}
"""The sticks' sysfs is kept beside their nodes, and mounted over these folders of the node."""


class Sticks:
    """One node's."""

    def __init__(self, node, number, note):
        # From the host, so that it works while the node is down.
        self._dev = node.node.folder / "dev"
        self._note = lambda text: note(f"{node.name}: {text}")
        self.names = [f"{kind}{number}{x}" for kind in RESOURCES for x in "abcdefgh"[:EACH]]
        self.plugged_at = {}
        self._history = [(0.0, {})]
        self._plugs, self._raw = itertools.count(1), {}
        for folder in ("chaos/by-id", "chaos/sys/char", "chaos/sys/bus", "char", "bus/usb/099"):
            (self._dev / folder).mkdir(parents=True, exist_ok=True)
        for name in self.names:
            self.plug(name)

    @property
    def now(self):
        """The name of the stick at each minor number."""
        return self._history[-1][1]

    def at(self, minor, *, since):
        """The names of the sticks that have had this number at any moment since then."""
        history = list(self._history)
        ends = [began for began, _ in history[1:]] + [float("inf")]
        states = (state for (_, state), end in zip(history, ends, strict=True) if end >= since)
        return frozenset(state[minor] for state in states if minor in state)

    def plug(self, name):
        self._plug(name, next(n for n in itertools.count() if n not in self.now))

    def replace(self, name, *, by):
        self._plug(by, self.unplug(name))

    def _plug(self, name, minor):
        self._note(f"plugging {name} in as {minor}")
        self.plugged_at[name] = time.time()
        self._history.append((time.time(), self.now | {minor: name}))
        plug, port = next(self._plugs), f"usb99/99-{minor}"
        (self._dev / f"chaos/sys/bus/{port}/tty").mkdir(parents=True)
        for file, value in (("busnum", 99), ("devnum", plug)):
            (self._dev / f"chaos/sys/bus/{port}/{file}").write_text(f"{value}\n")
        number = f"{LOCAL_MAJOR}:{minor}"
        (self._dev / f"chaos/sys/char/{number}").symlink_to(f"/sys/devices/virtual/misc/{port}/tty")
        self._raw[minor] = self._dev / f"bus/usb/099/{plug:03}"
        os.mknod(self._raw[minor], stat.S_IFCHR | 0o600, os.makedev(RAW_MAJOR, plug))
        node = self._dev / f"chaos/tty{minor}"
        os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(LOCAL_MAJOR, minor))
        (self._dev / f"char/{number}").symlink_to(f"../chaos/tty{minor}")
        self._link(name.removesuffix(TWIN), minor)

    def unplug(self, name):
        """Gives the number that it had."""
        minor, number = self._minor(name), f"{LOCAL_MAJOR}:{self._minor(name)}"
        self._note(f"unplugging {name} from {minor}")
        for path in (f"chaos/tty{minor}", f"char/{number}", f"chaos/sys/char/{number}"):
            (self._dev / path).unlink()
        self._raw.pop(minor).unlink()
        shutil.rmtree(self._dev / f"chaos/sys/bus/usb99/99-{minor}")
        if name.endswith(TWIN):
            self._link(first := name.removesuffix(TWIN), self._minor(first))
        else:
            (self._dev / f"chaos/by-id/{name}").unlink()
        self._history.append((time.time(), {n: s for n, s in self.now.items() if n != minor}))
        return minor

    def _minor(self, name):
        (minor,) = (n for n, each in self.now.items() if each == name)
        return minor

    def _link(self, name, minor):
        (scratch := self._dev / "chaos/by-id/.new").symlink_to(f"../tty{minor}")
        scratch.replace(scratch.with_name(name))
