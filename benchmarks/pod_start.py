"""Times a pod from the request that creates it to its container's first line of output.

The end is the runtime's own timestamp. Pod status would hide the differences that are measured:
kubelet refreshes it once a second.
"""

import time
from datetime import datetime
from typing import Any

from testkit.sandbox import Node
from testkit.waiting import wait_for

PRINT_CPUS = "grep Cpus_allowed_list /proc/self/status; trap exit TERM; sleep 9999 & wait"


def first_line(node: Node, metadata: dict[str, Any]) -> list[str]:
    """Its words, of which the first is the timestamp."""
    log = node.path(f"/var/log/pods/default_{metadata['name']}_{metadata['uid']}/main/0.log")
    return wait_for(lambda: log.exists() and log.read_text(), within=120).split()


def timed_start(node: Node, manifest: dict[str, Any]) -> tuple[float, str]:
    """Milliseconds, and the last word that the container printed. The pod must land on `node`."""
    began = time.time()
    stamp, *_, word = first_line(node, node.create_pod(manifest)["metadata"])
    return (datetime.fromisoformat(stamp).timestamp() - began) * 1000, word
