"""A claim's first Prepare as the real kubelet times it, beside kubernetes-sigs/dra-example-driver.

Both drivers run on one node, and pods that claim from each take turns. Without the peer's binary
there are no rows.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import Options, Result
from benchmarks.pod_start import PRINT_CPUS, timed_start
from testkit import aligned
from testkit.dra import DRIVER, inventory_text
from testkit.sandbox import Node, running_sandbox
from testkit.waiting import wait_for

OURS, PEER = DRIVER, "gpu.example.com"
CLASSES = {OURS: "slot.example.com", PEER: PEER}
TURNS = (OURS, PEER, PEER, OURS)
DEVICES = 40
SECONDS = "dra_grpc_operations_duration_seconds_sum"


def measure(options: Options) -> Iterator[Result]:
    if not options.dra_example_driver:
        return
    inventory = inventory_text({"name": "example.com/slot", "count": DEVICES})
    times, numbers = defaultdict(list), itertools.count()
    with running_sandbox(inventory=inventory, services=["dra-driver"]) as node:
        _start_peer(node, options)
        for driver in TURNS * (1 if options.quick else DEVICES // 2):
            manifest = aligned.claiming(f"pod-{next(numbers)}", driver, "1m", command=PRINT_CPUS)
            del manifest["spec"]["containers"][0]["resources"]["limits"]
            before = _preparing_ms(node, driver)
            timed_start(node, manifest)
            times[driver].append(_preparing_ms(node, driver) - before)
    assert all(map(all, times.values())), f"kubelet did not time every Prepare: {times}"
    yield Result(
        name="prepare: first Prepare p50, as kubelet times it",
        measured=median(times[OURS]),
        unit="ms",
        baseline=median(times[PEER]),
        baseline_name="dra-example-driver",
        at_most=0.8,
    )


def _preparing_ms(node: Node, driver: str) -> float:
    """The time that kubelet has waited for this driver's Prepares so far."""
    page = node.cluster.call("GET", f"/api/v1/nodes/{node.name}/proxy/metrics").text
    lines = "".join(line for line in page.splitlines(True) if line.startswith(SECONDS))
    return 1000 * sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.labels["driver_name"] == driver
        and sample.labels["method_name"].endswith("/NodePrepareResources")
    )


def _start_peer(node: Node, options: Options) -> None:
    """With its class, and for each driver a template of its name. Its rate limit is raised."""
    flags = {
        "node-name": node.name,
        "kubeconfig": node.environment["KUBECONFIG"],
        "kube-api-qps": 10_000,
        "kube-api-burst": 10_000,
        "num-devices": DEVICES,
        "cdi-root": "/var/run/cdi",
    }
    binary = options.dra_example_driver.absolute()
    node.spawn("peer", [binary, *(f"--{name}={value}" for name, value in flags.items())])
    head = {"apiVersion": "resource.k8s.io/v1"}
    selector = {"cel": {"expression": f'device.driver == "{PEER}"'}}
    own_class = {"kind": "DeviceClass", "metadata": {"name": PEER}}
    node.apply(json.dumps(head | own_class | {"spec": {"selectors": [selector]}}))
    for driver, device_class in CLASSES.items():
        request = {"name": "one", "exactly": {"deviceClassName": device_class}}
        claim = {"spec": {"devices": {"requests": [request]}}}
        template = {"kind": "ResourceClaimTemplate", "metadata": {"name": driver}, "spec": claim}
        node.apply(json.dumps(head | template))
    wait_for(lambda: len({e["spec"]["driver"] for e in node.get("resourceslices")["items"]}) == 2)
