"""The real process through thousands of pods, with an API server and an ORM's reports."""

import shutil
import sys

import pytest

from bayplan.common.kube.resources import PODS
from bayplan.podresources import get_v1_client
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import LIST, placement, placements
from testkit.processes import running
from testkit.soak import soak


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_the_footprint_is_flat(node, api_server, kube, informer_flags):
    root = node.kubelet.layout.root
    command = [
        *(sys.executable, "-m", "bayplan.podresources", f"--node-name={node.name}"),
        *(f"--kubelet-dir={root}", f"--run-dir={node.run_dir}", *informer_flags),
        f"--cgroup-root={node.kubelet.cgroup_root}",
        f"--kubeconfig={api_server.kubeconfig_for('podresources')}",
    ]
    spec = {
        "nodeName": node.name,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "none"}],
    }

    async def lifecycle(number):
        name = f"{node.name}-{number}"
        metadata = {"namespace": "default", "name": name}
        uid = (await kube.create(PODS, {"metadata": metadata, "spec": spec}))["metadata"]["uid"]
        cgroup = node.kubelet.make_cgroup(uid)
        node.kubelet.allocate(listed_pod(name, devices("vendor.com/gpu", f"gpu{number}")))
        await node.publish("orm", placements(placement(name, [2], uid=uid)))
        assert [each.name for each in (await client.List(LIST)).pod_resources] == [name]
        node.kubelet.pods.clear()
        await kube.delete(PODS, name, namespace="default")
        shutil.rmtree(cgroup)

    with running(command, log=node.folder / "podresources.log") as process:
        async with get_v1_client(node.settings().socket, timeout=120) as client:
            await soak(lifecycle, pid=process.pid)
