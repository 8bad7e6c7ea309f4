"""Has kubelet bring an edit of the inventory's ConfigMap to the mounted file at once.

The ConfigMap's text is never used, only compared. A file carries no version, so with two sources
nothing could tell which was newer. Kubelet stays the file's one writer, and writes edits in order.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import ConfigMap, Key
from bayplan.common.kube.resources import CONFIG_MAPS
from bayplan.common.kubelet.pod_sync import request_sync

log = structlog.get_logger()
CONFIG_MAP = "bayplan-inventory"
PAUSES = (1.0, 2.0, 4.0)
"""Seconds after each request. Kubelet's own watch may have been behind when it got the last."""


async def hasten_edits(client: KubeClient, own_pod: str, file: Path) -> None:
    """Requests a sync of `own_pod`, NAMESPACE/NAME, after each edit that `file` does not have."""
    pod = Key(*own_pod.split("/"))
    watch = ListWatch(
        client,
        CONFIG_MAPS,
        ConfigMap,
        namespace=pod.namespace,
        fields=f"metadata.name={CONFIG_MAP}",
    )

    def is_behind() -> bool:
        found = watch.get(CONFIG_MAP, pod.namespace)
        if found and file.name in found.data:
            with suppress(OSError):
                return file.read_bytes() != found.data[file.name].encode()
        return False

    async with Supervisor() as tasks:
        tasks.start("inventory-watch", watch.run)
        async for _ in watch.objects.watch():
            seen = watch.objects.version
            for pause in PAUSES:
                if not is_behind():
                    break
                await _request(client, pod)
                if await watch.objects.changed(seen, within=pause):
                    break


async def _request(client: KubeClient, pod: Key) -> None:
    """Under the service's own name, which may annotate its own pod on every release."""
    try:
        async with KubeClient(replace(client.credentials, node="")) as own:
            await request_sync(own, pod)
    except ApiError as error:
        log.warning("the inventory's edit will come only in kubelet's own time", error=str(error))
