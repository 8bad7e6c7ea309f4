"""Shares of a GPU in real pods, with a stand-in for NVML; and `top` and the dashboard over them."""

import json
import re
import signal
from urllib.parse import urlencode

import pytest

from bayplan.common.cpulist import format_cpulist
from bayplan.sandbox import services, toolchain
from bayplan.sandbox.options import SERVICES
from testkit.devices import Sysroot, inventory_text
from testkit.fake_nvml import build_nvml, uses_gpu
from testkit.manifests import DEPLOY
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for
from testkit.whole_node import EXCLUSIVE_CPU, RESERVED_CPUS, WHOLE_CPU

pytestmark = pytest.mark.skipif(not RESERVED_CPUS, reason="an exclusive CPU needs two")
GIB = 1 << 30
LIBRARY = "/opt/nvidia/libnvidia-ml.so.570.86"
PROMETHEUS_PORT = 9090
INVENTORY = (
    inventory_text(
        "name: nvidia.com/gpu, expose: dra, cdi: {kind: nvidia.com/gpu, names: [GPU-1]},"
        " memory: 80Gi, shares: [10Gi, 40Gi]",
        "name: example.com/whole, cdi: {kind: nvidia.com/gpu, names: [GPU-2]}",
    )
    + f"placement: {{mode: all, reservedCpus: '{format_cpulist(RESERVED_CPUS)}'}}\n"
)


def gpu_pod(name, resource, mebibytes, *, gpu=1, percent=0, **more):
    """It uses so much, and twice that after `use_more`."""
    script = (
        f"exec 8< /dev/nvidia{gpu}; trap '{uses_gpu(2 * mebibytes, gpu=gpu)}' USR1;"
        f" {uses_gpu(mebibytes, gpu=gpu, percent=percent)};"
        " while :; do sleep 600 9>&- & wait; done"
    )
    return pod(name, limits={resource: 1}, command=script, restartPolicy="Never", **more)


@pytest.fixture(scope="module")
def node():
    """NVIDIA's library is where only its CDI spec says, as where the driver is a container."""
    with running_sandbox(inventory=INVENTORY, services=[], logs="gpu-shares") as node:
        machine = Sysroot(node.path("/"))
        machine.write(LIBRARY)
        build_nvml(machine.path(LIBRARY))
        devices = []
        for number, minor in ((1, 3), (2, 5)):
            machine.node(f"/dev/nvidia{number}", 1, minor)
            edits = {"deviceNodes": [{"path": f"/dev/nvidia{number}"}]}
            devices.append({"name": f"GPU-{number}", "containerEdits": edits})
        mount = {"hostPath": LIBRARY, "containerPath": LIBRARY, "options": ["bind", "ro"]}
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        machine.write(
            "/etc/cdi/gpu.json", json.dumps(spec | {"containerEdits": {"mounts": [mount]}})
        )
        for service in SERVICES:
            node.start_service(service, wait=False)
        for service in SERVICES:
            node.wait_ready(service)
        start_prometheus(node)
        node.run_pod(gpu_pod("neighbour", "nvidia.com/gpu-40gi", 40960, percent=60))
        yield node


def start_prometheus(node):
    """With the labels that the monitoring component's scrape job gives."""
    targets = [
        {
            "targets": [f"127.0.0.1:{services.http_port(node, service)}"],
            "labels": {"job": f"bayplan-{service}", "node": node.name},
        }
        for service in SERVICES
    ]
    job = {"job_name": "bayplan", "scrape_interval": "1s", "static_configs": targets}
    (config := node.home / "config/prometheus.yaml").write_text(
        json.dumps({"scrape_configs": [job]})
    )
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{PROMETHEUS_PORT}"]
    node.spawn(
        "prometheus",
        [str(toolchain.program("prometheus")), *flags, "--storage.tsdb.path=/var/lib/prometheus"],
    )


def use_more(node, name):
    node.pod_exec(name, "kill -USR1 1")


def ending(node, name):
    def terminated():
        [status] = node.read_pod(name)["status"].get("containerStatuses") or [{"state": {}}]
        return status["state"].get("terminated")

    return wait_for(terminated, within=60)


def bayplan(node, *arguments):
    return node.run(["bayplan", *arguments])


def assert_neighbour_runs(node):
    assert node.read_pod("neighbour")["status"]["phase"] == "Running"
    assert node.pod_exec("neighbour", "echo $BAYPLAN_SHARE_BYTES") == str(40 * GIB)


def test_an_overrun_is_ended_through_restarts_of_the_driver_and_its_neighbour_is_not(node):
    for name in ("first", "second", "third"):
        node.run_pod(gpu_pod(name, "nvidia.com/gpu-10gi", 6000))
    stays(lambda: node.read_pod("first")["status"]["phase"] == "Running", during=2)
    use_more(node, "first")
    assert ending(node, "first")["exitCode"] == 137
    events = "events", "--field-selector=reason=GPUMemoryExceeded"
    [event] = wait_for(lambda: node.get(*events)["items"])
    assert event["message"] == (
        "container main was ended: it used 12000Mi of the memory of GPU-1, and its share is 10Gi"
    )

    node.signal("dra-driver", signal.SIGKILL)
    use_more(node, "second")
    assert ending(node, "second")["exitCode"] == 137
    node.start_service("dra-driver")
    use_more(node, "third")
    assert ending(node, "third")["exitCode"] == 137
    assert_neighbour_runs(node)
    node.delete_pods("first", "second", "third")


def test_nothing_in_a_pods_spec_raises_its_limit(node):
    """A hook that never ends keeps both containers out of the pod's status."""
    manifest = gpu_pod("crafty", "nvidia.com/gpu-10gi", 19000)
    manifest["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu-10gi"] = 2
    [greedy] = gpu_pod("crafty", "nvidia.com/gpu-10gi", 11000)["spec"]["containers"]
    greedy["env"] = [{"name": "BAYPLAN_SHARE_BYTES", "value": str(80 * GIB)}]
    greedy["lifecycle"] = {"postStart": {"exec": {"command": ["sleep", "600"]}}}
    manifest["spec"]["containers"].append(greedy | {"name": "greedy"})
    node.create_pod(manifest)

    def states():
        statuses = node.read_pod("crafty")["status"].get("containerStatuses", ())
        found = {each["name"]: [*each["state"]] for each in statuses}
        return found.get("greedy") == ["terminated"] and found

    assert wait_for(states, within=60) == {"main": ["running"], "greedy": ["terminated"]}
    assert_neighbour_runs(node)
    node.delete_pods("crafty")


@pytest.fixture(scope="module")
def others(node):
    """Beside the neighbour: an idle holder of the plugin's card, and a busy exclusive CPU."""
    node.run_pod(gpu_pod("whole", "example.com/whole", 512, gpu=2))
    node.run_pod(pod("pinned", limits=WHOLE_CPU, command="while :; do :; done"))
    yield
    node.delete_pods("whole", "pinned")


def test_top_shows_what_each_holder_uses(node, others):
    def measured():
        data = json.loads(bayplan(node, "top", "-o", "json"))
        by_pod = {each["pod"]: each for each in data["holders"] if each["busy"] is not None}
        return (
            by_pod.keys() == {"neighbour", "whole", "pinned"}
            and by_pod["pinned"]["busy"] > 0.5
            and (by_pod, data)
        )

    holders, data = wait_for(measured, within=60)
    keys = "resource", "id", "memory_used_bytes", "memory_bytes", "busy", "idle_seconds"
    shown = [holders["neighbour"][key] for key in keys]
    assert shown == ["nvidia.com/gpu-40gi", "GPU-1", 40 * GIB, 40 * GIB, 0.6, None]
    assert (holders["whole"]["memory_used_bytes"], holders["whole"]["busy"]) == (512 << 20, 0)
    assert holders["whole"]["idle_seconds"] >= 0
    assert (holders["pinned"]["resource"], holders["pinned"]["id"]) == ("cpu", str(EXCLUSIVE_CPU))
    [totals] = data["namespaces"]
    assert [totals[key] for key in ("pods", "gpus", "gpus_idle", "cpus")] == [3, 1.5, 1, 1]
    row = r"default/neighbour +main +sandbox +gpu-40gi GPU-1 +40Gi of 40Gi +60%\n"
    assert re.search(row, bayplan(node, "top"))
    assert re.search(r"\ndefault +3 +1.5 +0.6 +1 ", bayplan(node, "top", "--by", "namespace"))
    # The pinned pod has the only CPU that can be given out.
    assert {"node": node.name, "resource": "nvidia.com/gpu-10gi", "count": 4} in data["stranded"]
    empty = bayplan(node, "top", "-n", "other").splitlines()[0]
    assert empty == "No pod in namespace other holds a GPU or exclusive CPUs."
    assert "shares are enforced by bayplan" in bayplan(node, "status", node.name)


def test_every_panel_of_the_dashboard_has_data(node, others):
    def ask(expression):
        query = expression.replace("$node", ".*").replace("$__rate_interval", "5m")
        page = node.fetch(PROMETHEUS_PORT, f"/api/v1/query?{urlencode({'query': query})}")
        return json.loads(page)["data"]["result"] if page else []

    dashboard = json.loads((DEPLOY / "components/monitoring/dashboard.json").read_text())
    panels = {panel["title"]: panel["targets"] for panel in dashboard["panels"]}

    def without_data():
        return [
            title for title, targets in panels.items() if not all(ask(t["expr"]) for t in targets)
        ]

    def all_have_data():
        assert without_data() == []
        return True

    wait_for(all_have_data, within=60)

    def by(label, title):
        return {e["metric"][label]: float(e["value"][1]) for e in ask(panels[title][0]["expr"])}

    wait_for(lambda: by("pod", "Held idle for").keys() == {"whole"})
    assert by("pod", "GPU memory used, of each share")["neighbour"] == 1
    assert by("pod", "How busy GPUs are")["neighbour"] == 0.6
    assert by("pod", "Pods and their devices").keys() == {"neighbour", "whole"}
