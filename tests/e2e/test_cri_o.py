"""What differs on CRI-O. It needs `crio` and `pinns` on PATH.

BAYPLAN_TEST_RUNTIME=cri-o runs the other end-to-end tests on it too.
"""

import shutil

import pytest

from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("crio"), reason="crio is not on PATH"),
]
INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: all, reservedCpus: 0}
resources:
  - {name: example.com/plugin, paths: {path: /dev/stick-a, containerPath: /dev/ttyUSB0}}
  - {name: example.com/dra, expose: dra, paths: {path: /dev/stick-b, containerPath: /dev/ttyUSB0}}
  - {name: example.com/link, paths: /dev/by-id/*}
"""


@pytest.fixture(scope="module")
def node():
    services = ["device-plugin", "dra-driver", "orm"]
    with running_sandbox(
        runtime="cri-o",
        cgroup_driver="systemd",
        inventory=INVENTORY,
        services=services,
        logs="cri-o",
    ) as node:
        for minor, name in enumerate(["ttyUSB0", "stick-a", "stick-b", "ttyUSB3"]):
            node.run(["mknod", f"/dev/{name}", "c", "188", str(minor)])
        node.run(["sh", "-ec", "mkdir /dev/by-id; ln -s ../ttyUSB3 /dev/by-id/c"])
        yield node


@pytest.mark.parametrize(
    ("resource", "path", "minor"),
    [("plugin", "/dev/ttyUSB0", "1"), ("dra", "/dev/ttyUSB0", "2"), ("link", "/dev/by-id/c", "3")],
)
def test_a_privileged_pod_gets_its_device_at_a_path_that_the_host_has(node, resource, path, minor):
    manifest = pod(resource, limits={f"example.com/{resource}": 1})
    manifest["spec"]["containers"][0]["securityContext"] = {"privileged": True}
    node.run_pod(manifest, within=30)
    assert node.pod_exec(resource, f"stat -c %T {path}") == minor


def test_the_orm_pins_a_container_as_it_is_created(node):
    found = node.run_pod(pod("pinned", limits={"cpu": "1", "memory": "32Mi"}))
    id_ = found["status"]["containerStatuses"][0]["containerID"].removeprefix("cri-o://")
    cpu = node.oci_spec(id_)["linux"]["resources"]["cpu"]["cpus"]
    assert int(cpu) > 0
    assert node.pod_exec("pinned", "grep Cpus_allowed_list /proc/1/status | cut -f2") == cpu
    node.kill_container(id_)
    wait_for(
        lambda: node.read_pod("pinned")["status"]["containerStatuses"][0]["restartCount"], within=60
    )


def test_pods_run_again_after_a_reboot(node):
    node.run_pod(pod("plain"))
    node.reboot()
    wait_for(
        lambda: node.read_pod("plain")["status"]["containerStatuses"][0]["restartCount"], within=60
    )
    assert node.wait_running("plain")["status"]["containerStatuses"][0]["containerID"].startswith(
        "cri-o://"
    )
