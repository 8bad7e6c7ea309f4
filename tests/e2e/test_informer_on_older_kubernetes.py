"""Before 1.33, kubelet shows its pods and configuration only to a holder of nodes/proxy."""

import json

import pytest
import yaml

from bayplan.sandbox.options import NODE_NAME
from testkit.informer import COMPONENTS, calling_sandbox
from testkit.sandbox import pod, running_sandbox

pytestmark = pytest.mark.slow


@pytest.fixture(params=["1.32.3", "1.30.3"])
def node(request):
    with running_sandbox(
        services=["informer"],
        kubernetes=request.param,
        service_arguments={"informer": ["--kubelet-sync-interval=500ms"]},
    ) as node:
        yield node


async def test_pods_are_served_at_once_and_their_folders_with_the_opt_in_right(node):
    uid = node.run_pod(pod("web"))["metadata"]["uid"]
    async with calling_sandbox(node) as informer:
        state = await informer.until(NODE_NAME, lambda s: s.pods and " 403 " in s.kubelet_error)
        assert "informer-nodes-proxy" in state.kubelet_error
        assert not state.pods[0].cgroup_dir

        component = yaml.safe_load(
            (COMPONENTS / "informer-nodes-proxy/kustomization.yaml").read_text()
        )
        patch = json.dumps(yaml.safe_load(component["patches"][0]["patch"]))
        node.kubectl("patch", "clusterrole/bayplan-kubelet-reader", "--type=json", f"-p={patch}")
        node.restart("kubelet")  # It remembers a refusal for half a minute.
        state = await informer.until(NODE_NAME, lambda s: s.pods[0].cgroup_dir, within=90)
    assert state.pods[0].cgroup_dir == f"kubepods/besteffort/pod{uid}"
