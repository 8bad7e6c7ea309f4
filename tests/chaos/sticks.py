"""Made-up USB sticks, plugged in as the kernel and udev would.

A stick gets the lowest free device number, as /dev/chaos/ttyN, and a link by its own name in
/dev/chaos/by-id. A container that has a number reaches whichever stick has that number now.
"""

import itertools
import os
import stat
import time

LOCAL_MAJOR = 240  # Set aside for local use, so no driver is behind these nodes.
RESOURCES = ("plugged", "claimed")
EACH = 3
STRANGER = "stranger"
"""A stick that is in no inventory."""


class Sticks:
    """One node's."""

    def __init__(self, node, number, note):
        # From the host, so that it works while the node is down.
        self._dev = node.node.folder / "dev"
        self._note = lambda text: note(f"{node.name}: {text}")
        self.names = [f"{kind}{number}{x}" for kind in RESOURCES for x in "abcdefgh"[:EACH]]
        self._history = [(0.0, {})]
        for folder in ("chaos/by-id", "char"):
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
        self._history.append((time.time(), self.now | {minor: name}))
        number = os.makedev(LOCAL_MAJOR, minor)
        os.mknod(self._dev / f"chaos/tty{minor}", stat.S_IFCHR | 0o600, number)
        (self._dev / f"char/{LOCAL_MAJOR}:{minor}").symlink_to(f"../chaos/tty{minor}")
        (self._dev / f"chaos/by-id/{name}").symlink_to(f"../tty{minor}")

    def unplug(self, name):
        """Gives the number that it had."""
        (minor,) = (n for n, each in self.now.items() if each == name)
        self._note(f"unplugging {name} from {minor}")
        for path in (f"chaos/tty{minor}", f"char/{LOCAL_MAJOR}:{minor}", f"chaos/by-id/{name}"):
            (self._dev / path).unlink()
        self._history.append((time.time(), {n: s for n, s in self.now.items() if n != minor}))
        return minor
