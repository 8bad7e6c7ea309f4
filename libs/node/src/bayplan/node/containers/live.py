"""Follows the node's cgroups with inotify, and with a slow poll behind it."""

from pathlib import Path

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.node.containers.cgroups import Cgroups, Container, Listing

BACKSTOP_SECONDS = 10.0
WATCHED_BACKSTOP_SECONDS = 60.0
"""While inotify watches every cgroup that a pod or a container could appear in."""


class NodeContainers:
    """Keeps `listing` current while `run` runs. Before a decision, call `refresh`."""

    def __init__(self, cgroup_root: Path) -> None:
        self.cgroups = Cgroups(cgroup_root)
        self.listing: Latest[Listing | None] = Latest(None)
        """It changes when a cgroup is made or removed. None while nothing is known."""

    def refresh(self) -> Listing | None:
        """Read the cgroups now. The answer has every container that existed before this call."""
        self.listing.set(self.cgroups.list())
        return self.listing.value

    def running(self, pod_uid: str, *, afresh: bool = False) -> list[Container]:
        """Those of the pod's containers that have a process now, its sandbox among them."""
        listing = self.refresh() if afresh else self.listing.value
        pod = listing.pods.get(pod_uid) if listing else None
        return list(filter(self.cgroups.is_populated, pod.containers.values())) if pod else []

    async def run(self) -> None:
        with FolderWatch(backstop=BACKSTOP_SECONDS) as watch:
            async for _ in watch.changes():
                listing = self.refresh()
                parents = listing.parents if listing else ()
                watch.follow(Path(self.cgroups.hierarchy + path) for path in ("", *parents))
                is_watched = listing and watch.news() is not None
                watch.backstop = WATCHED_BACKSTOP_SECONDS if is_watched else BACKSTOP_SECONDS
