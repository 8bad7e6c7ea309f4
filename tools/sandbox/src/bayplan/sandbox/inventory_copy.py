"""Runs inside a sandbox: keeps the inventory's ConfigMap equal to the file that the services read.

An admission policy reads it, to learn which resource names a DeviceClass may stand for.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.sandbox.cluster import Cluster
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import INVENTORY_CONFIG_MAP, NAMESPACE


async def keep_copy(inventory: Path, cluster: Cluster) -> None:
    copied = None
    with FolderWatch([inventory.parent], backstop=1, writes=True) as watch:
        async for _ in watch.changes():
            with suppress(OSError, SandboxError):  # The next round tries again.
                if (content := inventory.read_bytes()) != copied:
                    cluster.apply(_config_map(content.decode(errors="replace")))
                    copied = content


def _config_map(text: str) -> dict[str, object]:
    metadata = {"name": INVENTORY_CONFIG_MAP, "namespace": NAMESPACE}
    data = {"inventory.yaml": text}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


if __name__ == "__main__":
    home = Path(sys.argv[1])
    pki = home / "pki"
    inside = Cluster(kubectl=home / "bin/kubectl", kubeconfig=pki / "admin.kubeconfig", pki=pki)
    asyncio.run(keep_copy(Path(sys.argv[2]), inside))
