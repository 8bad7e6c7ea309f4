"""How fast the stock scheduler binds pods that ask for shares, against those for whole GPUs.

A real API server and scheduler get simulated nodes of 8 GPUs, with the slices that the driver would
publish. Each round has a cluster of its own, and its pods take half of the cluster's GPUs or fewer.
"""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from statistics import median

from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import NODES, PODS
from bayplan.dra.driver import Features
from bayplan.dra.publish.slices import slice_contents
from bayplan.dra_driver.offer import build_offer
from bayplan.dra_driver.publish.entries import device_classes, slice_devices
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry
from bayplan.hardware.sources.count import Count
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from benchmarks.harness import Options, Result
from testkit.dra import API, DRIVER
from testkit.dra_scheduler import running_scheduler
from testkit.waiting import eventually

GPU, GI = "example.com/gpu", 1 << 30
SOURCE = Count(8, "GPU")
PLAIN = Resource(name=GPU, expose="dra", source=SOURCE)
SHARED = Resource(
    name=GPU, expose="dra", source=SOURCE, memory=81559 << 20, shares=(10 * GI, 20 * GI, 40 * GI)
)
FEATURES = Features(taints=True, consumable_capacity=True, shared_counters=True)
UNLIMITED = ("--kube-api-qps=10000", "--kube-api-burst=10000")
"""Under its rate limit the scheduler binds every kind of pod equally slowly."""
ROUNDS = {
    "share pods": (SHARED, [each.name for each in SHARED.names[1:]]),
    "whole-GPU pods": (SHARED, [GPU]),
    "whole-GPU pods, no shares offered": (PLAIN, [GPU]),
}


def measure(options: Options) -> Iterator[Result]:
    nodes, turns = (5, 1) if options.quick else (100, 3)
    rates: dict[str, list[float]] = {name: [] for name in ROUNDS}
    for _, (name, (resource, asked)) in itertools.product(range(turns), ROUNDS.items()):
        with running_scheduler(NEWEST_KUBERNETES, *UNLIMITED) as server:
            kube = KubeClient(load_credentials(server.kubeconfig))
            rates[name].append(asyncio.run(_rate(kube, resource, asked, nodes)))
    shares, *baselines = ROUNDS
    for baseline in baselines:
        yield Result(
            name=f"shares: pods bound, {nodes} nodes of 8 GPUs",
            measured=median(rates[shares]),
            unit="pods/s",
            baseline=median(rates[baseline]),
            baseline_name=baseline,
            at_least=0.5,
        )


async def _rate(kube: KubeClient, resource: Resource, asked: Sequence[str], nodes: int) -> float:
    async def bind(names: Sequence[str]) -> None:
        for name, wanted in zip(names, itertools.cycle(asked)):
            container = {"name": "c", "image": "i", "resources": {"limits": {wanted: 1}}}
            metadata = {"name": name, "namespace": "default"}
            await kube.create(PODS, {"metadata": metadata, "spec": {"containers": [container]}})
        await eventually(all_bound, within=600)

    async def all_bound() -> bool:
        query = {"fieldSelector": "spec.nodeName=", "limit": "1"}
        return b'"items":[]' in await kube.request("GET", PODS.path(), query=query)

    async with kube:
        await _simulate(kube, resource, nodes)
        await bind(["warm-up"])
        began = time.monotonic()
        await bind([f"pod-{number}" for number in range(4 * nodes)])
        return 4 * nodes / (time.monotonic() - began)


async def _simulate(kube: KubeClient, resource: Resource, nodes: int) -> None:
    catalog = Catalog({GPU: Entry(resource, tuple(SOURCE.devices(8)))})
    entries = slice_devices(build_offer(catalog, withheld={}), [], FEATURES)
    contents = slice_contents(entries, driver=DRIVER, version="v1", features=FEATURES)
    for each in device_classes([resource], DRIVER):
        spec: Json = {"selectors": [{"cel": {"expression": text}} for text in each.selectors]}
        spec["extendedResourceName"] = each.extended_resource
        await kube.create(API.classes, {"metadata": {"name": each.name}, "spec": spec})
    room = {"pods": "110", "cpu": "64", "memory": "512Gi"}
    for node in (f"node-{number}" for number in range(nodes)):
        status = {"capacity": room, "allocatable": room}
        await kube.create(NODES, {"metadata": {"name": node}, "status": status})
        pool = {"name": node, "generation": 1, "resourceSliceCount": len(contents)}
        for index, content in enumerate(contents):
            spec = {"driver": DRIVER, "nodeName": node, "pool": pool, **content}
            await kube.create(API.slices, {"metadata": {"name": f"{index}-{node}"}, "spec": spec})
