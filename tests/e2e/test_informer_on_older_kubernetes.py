"""Before 1.33, kubelet shows its pods and configuration only to a holder of nodes/proxy."""

import pytest

from bayplan.sandbox.options import NODE_NAME
from testkit.informer import calling_sandbox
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


async def test_the_shipped_rights_are_enough_to_read_kubelet(node):
    uid = node.run_pod(pod("web"))["metadata"]["uid"]
    async with calling_sandbox(node) as informer:
        state = await informer.until(NODE_NAME, lambda s: s.pods and s.pods[0].cgroup_dir)
    assert (state.pods[0].cgroup_dir, state.kubelet_error) == (f"kubepods/besteffort/pod{uid}", "")
