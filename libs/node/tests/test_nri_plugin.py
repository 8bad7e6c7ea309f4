import asyncio

import pytest

from bayplan.common.aio.tasks import Supervisor
from bayplan.node.nri import CallError, Plugin, cgroup_of, network_namespace
from bayplan.wire import nri_pb2 as nri
from testkit.fake_runtime import FakeCgroups, FakeRuntime, RefusedError
from testkit.waiting import eventually


class Recorder(Plugin):
    def __init__(self, socket):
        super().__init__(socket, name="recorder", index="50", budget=1)
        self.seen = []

    async def synchronize(self, pods, containers):
        self.seen.append([each.name for each in (*pods, *containers)])

    async def run_pod_sandbox(self, pod):
        self.seen.append(pod.name)

    async def create_container(self, pod, container):
        if container.name == "refused":
            raise CallError("not this one")
        if container.name == "late":
            await asyncio.Event().wait()
        return nri.ContainerAdjustment(annotations={"seen": "yes"})

    def call_failed(self, method, request):
        self.seen.append(f"{method} failed")


def manifest(name, *containers):
    spec = {"containers": [{"name": each} for each in containers]}
    return {"metadata": {"name": name, "uid": name}, "spec": spec}


@pytest.mark.parametrize("modern", [False, True])
async def test_a_plugin_is_sent_the_calls_that_it_overrides(short_tmp, modern):
    cgroups = FakeCgroups(short_tmp / "cgroup", cpus="0", mems="0")
    runtime = FakeRuntime(short_tmp / "nri.sock", cgroups, modern=modern)
    await (await runtime.add_pod(manifest("old", "main"))).run("main")
    await runtime.listen()
    plugin = Recorder(runtime.socket)
    async with Supervisor() as tasks:
        tasks.start("nri", plugin.run)
        await eventually(lambda: runtime.connected and plugin.connected.value)
        assert runtime._events == 1 << nri.RUN_POD_SANDBOX - 1 | 1 << nri.CREATE_CONTAINER - 1

        pod = await runtime.add_pod(manifest("new", "main", "refused", "late"))
        assert (await pod.run("main")).message.annotations == {"seen": "yes"}
        with pytest.raises(RefusedError, match="not this one"):
            await pod.create("refused")
        assert not (await pod.create("late")).message.annotations
        assert plugin.seen == [["old", "main"], "new", "CreateContainer failed"]

        runtime.close()
        await eventually(lambda: not plugin.connected.value)


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/kubepods/pod1/c", "/kubepods/pod1/c"),
        ("kubepods-pod1.slice:crio:c", "/kubepods.slice/kubepods-pod1.slice/crio-c.scope"),
    ],
)
def test_a_cgroup_is_found_under_either_driver(given, path):
    assert cgroup_of(nri.Container(linux={"cgroups_path": given})) == path


def test_a_pod_on_the_hosts_network_has_no_namespace():
    own = [{"type": "ipc"}, {"type": "network", "path": "/var/run/netns/cni-1"}]
    assert network_namespace(nri.PodSandbox(linux={"namespaces": own})) == "/var/run/netns/cni-1"
    assert network_namespace(nri.PodSandbox(linux={"namespaces": own[:1]})) == ""
