"""Decides when a pod that nobody lists any more has really left the node."""

import time
from collections.abc import Collection

from bayplan.node.containers.live import NodeContainers

PATIENCE_SECONDS = 3.0
"""For a pod that is too new to be in any list, or to have a cgroup."""


class Departures:
    """Tells which of the pods that nobody lists have gone.

    A pod that is deleted by force leaves every list at once, and runs until kubelet stops it. So no
    pod has gone while the kernel has a process of its, however long that takes.
    """

    def __init__(self, containers: NodeContainers) -> None:
        self._containers = containers
        self._missing_since: dict[str, float] = {}

    def gone(self, unlisted: Collection[str]) -> set[str]:
        """Give it all the UIDs that neither the API server nor kubelet lists, every time."""
        now = time.monotonic()
        self._missing_since = {uid: self._missing_since.get(uid, now) for uid in unlisted}
        due = {uid for uid, since in self._missing_since.items() if now - since >= PATIENCE_SECONDS}
        if due:
            self._containers.refresh()
        return {uid for uid in due if not self._containers.running(uid)}
