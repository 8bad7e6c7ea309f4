"""Runs inside a sandbox: keeps a hosts file of the cluster's Services, which dnsmasq serves."""

import asyncio
import sys
from pathlib import Path

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.files import write_atomically
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import Resource


async def keep_hosts(hosts: Path) -> None:
    async with KubeClient(load_credentials()) as client, Supervisor() as tasks:
        services = ListWatch(client, Resource("", "v1", "services"), AnyObject)
        tasks.start("services", services.run)
        async for known in services.objects.watch():
            lines = [
                f"{address} {key.name}.{key.namespace}.svc.cluster.local\n"
                for key, service in known.items()
                if (address := service.spec.get("clusterIP", "None")) != "None"
            ]
            write_atomically(hosts, "".join(lines).encode(), mode=0o644, durable=False)


if __name__ == "__main__":
    asyncio.run(keep_hosts(Path(sys.argv[1])))
