"""Refuses every container of a pod that has yet to get a network interface from the DRA driver.

Kubelet gives a driver no say in containers that do not name its claim, and the runtime skips a
plugin that is dead or late. So this one runs in a container of its own, and is asked last. It only
reads the links in the driver's attachments, and costs far less memory than the driver's modules.

    python -m bayplan.node.nri.network_guard NRI_SOCKET FOLDER
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from bayplan.common.logs import configure_logging
from bayplan.node.nri.connection import CallError
from bayplan.node.nri.messages import network_namespace
from bayplan.node.nri.plugin import Plugin
from bayplan.node.nri.sentinel import INDEX
from bayplan.wire import nri_pb2 as nri

NAME = "bayplan-network-guard"


def target_of(link: Path) -> str:
    """Empty if there is no such link."""
    try:
        return os.readlink(link)
    except FileNotFoundError:
        return ""


def is_ready_in(attachment: Path, sandbox: str) -> bool:
    """Whether the interface of this attachment's folder is set up in that network namespace."""
    return target_of(attachment / "sandbox") == sandbox and (attachment / "ready").is_symlink()


class NetworkGuard(Plugin):
    """Fails a container's creation, which kubelet retries even in a pod that never restarts."""

    def __init__(self, socket: Path, folder: Path) -> None:
        """`folder` has one for each driver, which has one for each attachment."""
        super().__init__(socket, name=NAME, index=INDEX, budget=1)
        self._folder = folder

    async def create_container(self, pod: nri.PodSandbox, container: nri.Container) -> None:
        for each in self._folder.glob("*/bp-*"):
            if target_of(each / "pod") == pod.uid and not is_ready_in(each, network_namespace(pod)):
                raise CallError("bayplan: the DRA driver has yet to give this pod its interface")


if __name__ == "__main__":
    configure_logging(NAME, "info")
    # The first process of a container has no default action for a signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    asyncio.run(NetworkGuard(*map(Path, sys.argv[1:])).run())
