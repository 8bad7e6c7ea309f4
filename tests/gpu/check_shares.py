"""CUDA in pods that share a real NVIDIA card. `make test-gpu` runs this, and prints its figures.

The DRA driver and the device plugin run from their images, with the `gpu` component. Set
BAYPLAN_TEST_IMAGES to an archive of those, on a machine that cannot build them.
"""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.image import write_image
from bayplan.sandbox.options import API_PORT, NODE_ADDRESS
from testkit.deployment import Deployment
from testkit.devices import inventory_text
from testkit.images import build_images
from testkit.manifests import copy_of_deploy, write_overlay
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for

pytestmark = pytest.mark.timeout(300)
IMAGE = "localhost/hold:test"
CONTEXT_MEBIBYTES = 700
"""More than a CUDA context takes."""


def card(field):
    query = [f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    return run(["nvidia-smi", *query]).strip()


@pytest.fixture(scope="module")
def half():
    """In MiB: two shares of this size take all that the card can give."""
    if missing := [name for name in ("nvidia-smi", "nvcc", "nvidia-ctk") if not shutil.which(name)]:
        pytest.fail(f"this needs {' and '.join(missing)} on PATH")
    # An odd number, since whole Gi would give the resource another name.
    return (int(card("memory.total")) - int(card("memory.reserved"))) // 2 - 2 | 1


def workload_image(folder):
    program = folder / "hold"
    run(["nvcc", "-arch=native", "-o", program, Path(__file__).with_name("hold.cu")])
    # NVIDIA's driver also needs these parts of the C library.
    libraries = re.findall(r"(/\S+) \(0x", run(["ldd", program]))
    beside = Path(next(path for path in libraries if "/libc.so" in path)).parent
    libraries += [f"{beside}/{name}" for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1")]
    files = {"/bin/hold": program} | {path: Path(path) for path in libraries}
    write_image(toolchain.program("busybox"), folder / "hold.tar", name=IMAGE, files=files)
    return folder / "hold.tar"


@pytest.fixture(scope="module")
def deployment(half, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    archives = [workload_image(folder), os.environ.get("BAYPLAN_TEST_IMAGES") or build_images()]
    with running_sandbox(services=[], kubelet_config={"syncFrequency": "3s"}, logs="gpu") as node:
        for archive in archives:
            node.import_image(Path(archive))
        node.run([shutil.which("nvidia-ctk"), "cdi", "generate", "--output=/etc/cdi/nvidia.yaml"])
        deployment = Deployment(node, copy_of_deploy(folder))
        deployment.inventory.write_text(inventory(f"expose: dra, shares: [{half}Mi]"))
        overlay = write_overlay(
            deployment.deploy,
            "gpu",
            resources=["overlays/devices-only"],
            components=["gpu"],
            **api_address(),
        )
        deployment.install(overlay)
        print(f"\n{card('name')}, driver {card('driver_version')}, Linux {os.uname().release}")
        yield deployment
        deployment.keep_logs()


def api_address():
    """This sandbox has no kube-proxy, which a machine with a GPU may not be able to run."""
    variables = {"KUBERNETES_SERVICE_HOST": NODE_ADDRESS, "KUBERNETES_SERVICE_PORT": str(API_PORT)}
    path = "/spec/template/spec/containers/0/env/-"
    patch = [
        {"op": "add", "path": path, "value": {"name": name, "value": value}}
        for name, value in variables.items()
    ]
    return {"patches": [{"target": {"kind": "DaemonSet"}, "patch": json.dumps(patch)}]}


def inventory(keys, source="cdi: {kind: nvidia.com/gpu, names: ['0']}"):
    return inventory_text(f"name: nvidia.com/gpu, {source}, {keys}")


def start(node, name, resource, *arguments):
    """Runs `hold` as an ordinary user."""
    manifest = pod(name, limits={resource: 1}, restartPolicy="Never")
    manifest["spec"]["securityContext"] = {"runAsUser": 1000}
    manifest["spec"]["containers"][0] |= {"image": IMAGE, "command": ["hold", *map(str, arguments)]}
    node.create_pod(manifest)


def said(node, name):
    """The program's first line."""

    def started():
        status = node.read_pod(name)["status"]
        assert status["phase"] != "Pending", status
        return True

    wait_for(started, within=60)
    return wait_for(lambda: node.kubectl("logs", name).strip(), within=30)


def status(deployment):
    return json.loads(deployment.bayplan("status", "-o", "json"))


def test_the_cards_memory_and_means_are_found_from_inside_the_pod(deployment):
    [limit] = wait_for(lambda: status(deployment)["nodes"][0]["memory_limits"], within=60)
    assert (limit["id"], limit["reason"]) == (card("uuid"), "")
    assert limit["enforced_by"] in ("driver", "bayplan")
    assert status(deployment)["attention"] == []
    print(deployment.bayplan("status", deployment.node.name))


def test_an_overrun_is_stopped_and_its_neighbour_gets_its_whole_share(deployment, half):
    node, share = deployment.node, f"nvidia.com/gpu-{half}mi"
    [limit] = status(deployment)["nodes"][0]["memory_limits"]
    start(node, "modest", share, 1000, "busy")
    assert said(node, "modest") == "holding 1000 MiB"

    start(node, "greedy", share, half + 4096)
    while (
        int(card("memory.used")) < half and node.read_pod("greedy")["status"]["phase"] != "Failed"
    ):
        time.sleep(0.02)
    taken = time.monotonic()
    wait_for(lambda: int(card("memory.used")) < half)
    lasted = time.monotonic() - taken
    wait_for(lambda: node.read_pod("greedy")["status"]["phase"] == "Failed")
    if limit["enforced_by"] == "driver":
        assert said(node, "greedy") == "failed: out of memory"
    else:
        [event] = node.get("events", "--field-selector=reason=GPUMemoryExceeded")["items"]
        assert event["involvedObject"]["name"] == "greedy"
        print(f"\n{event['message']}\nThe memory was free again after {lasted:.2f} s")
    assert node.read_pod("modest")["status"]["phase"] == "Running"

    def measured():
        holders = json.loads(deployment.bayplan("top", "-o", "json"))["holders"]
        return next((each for each in holders if each["pod"] == "modest" and each["busy"]), None)

    usage = wait_for(measured, within=30)
    assert 1000 << 20 < usage["memory_used_bytes"] < (1000 + CONTEXT_MEBIBYTES) << 20
    assert usage["busy"] > 0.2
    print(deployment.bayplan("top"))
    node.delete_pods("modest", "greedy")

    whole = half - CONTEXT_MEBIBYTES
    for name in ("left", "right"):
        start(node, name, share, whole)
    assert [said(node, name) for name in ("left", "right")] == [f"holding {whole} MiB"] * 2
    stays(lambda: int(card("memory.used")) > 2 * whole, during=6)
    print(deployment.bayplan("top"))
    node.delete_pods("left", "right")


def test_the_nvml_source_gives_the_whole_card_through_the_device_plugin(deployment):
    node = deployment.node
    deployment.inventory.write_text(inventory("expose: device-plugin", "nvml: {}"))
    deployment.install("overlays/gpu")
    wait_for(
        lambda: (
            node.get("node", node.name)["status"]["allocatable"].get("nvidia.com/gpu", "0") != "0"
        ),
        within=90,
    )
    start(node, "whole", "nvidia.com/gpu", 2000)
    assert said(node, "whole") == "holding 2000 MiB"

    def measured():
        done = json.loads(deployment.bayplan("top", "-o", "json"))["holders"]
        return next((each for each in done if each["idle_seconds"] is not None), None)

    assert wait_for(measured, within=60)["memory_used_bytes"] > 2000 << 20
    print(deployment.bayplan("top"))
