"""A two-socket node at the wire for the ORM: CPUs 0-3 on NUMA node 0, and 4-7 on node 1."""

import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

from bayplan.common.files import write_atomically
from bayplan.common.kube.resources import PODS
from bayplan.common.readiness import Readiness
from bayplan.common.reports.reader import read_report
from bayplan.orm import Settings, running_manager
from testkit.fake_pod_resources import FakeKubelet
from testkit.fake_runtime import FakeCgroups, FakeRuntime
from testkit.waiting import eventually

EVERY = set(range(8))


def container(name="main", cpu=None, memory="64Mi", *, sidecar=False, claims=(), **extended):
    """With `cpu`, its requests equal its limits. `cache=1` stands for example.com/cache."""
    limits = {"cpu": str(cpu), "memory": memory} if cpu else {}
    limits |= {f"example.com/{key}": str(amount) for key, amount in extended.items()}
    policy = {"restartPolicy": "Always"} if sidecar else {}
    resources = {"limits": limits, "claims": list(claims)}
    return {"name": name, "image": "none", "resources": resources, **policy}


def write_sysfs(root, *, online="0-7"):
    files = {"cpu/online": online}
    for cpu in EVERY:
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = cpu // 4
        files[f"cpu/cpu{cpu}/topology/core_id"] = cpu % 4
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = cpu
    for node in range(2):
        files[f"node/node{node}/cpulist"] = f"{node * 4}-{node * 4 + 3}"
        files[f"node/node{node}/distance"] = "20 10" if node else "10 20"
        files[f"node/node{node}/meminfo"] = f"Node {node} MemTotal: {8 << 20} kB"
    for name, content in files.items():
        path = root / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{content}\n".encode(), durable=False)


class OrmNode:
    """Without `kube`, there is no API server. The reconciler's period is long unless a test
    shortens it, so whatever happens is shown to follow from an event.
    """

    def __init__(self, folder, *, kube=None, kubeconfig=None, modern=False, **layout):
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.folder, self.kube, self.kubeconfig = folder, kube, kubeconfig
        self.state_dir, self.run_dir = folder / "state", folder / "run"
        self.checkpoint = self.state_dir / "orm/placements.json"
        write_sysfs(folder)
        self.cgroups = FakeCgroups(folder / "sys/fs/cgroup", cpus="0-7", mems="0-1", **layout)
        self.runtime = FakeRuntime(folder / "nri.sock", self.cgroups, modern=modern)
        self.kubelet = FakeKubelet(folder / "kubelet")
        self.manager = None
        self._running = AsyncExitStack()
        self.configure()

    def configure(self, mode="all", **placement):
        inventory = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory"}
        content = json.dumps(inventory | {"placement": {"mode": mode, **placement}})
        write_atomically(self.folder / "inventory.yaml", content.encode(), durable=False)

    def settings(self, **flags):
        return Settings(
            **{
                "config": self.folder / "inventory.yaml",
                "node_name": self.name,
                "sysroot": self.folder,
                "kubelet_dir": self.kubelet.layout.root,
                "state_dir": self.state_dir,
                "run_dir": self.run_dir,
                "kubeconfig": self.kubeconfig,
                "nri_socket": self.runtime.socket,
                "cdi_root": self.runtime.cdi_root,
                "reconcile_period": 600,
                "handler_budget": 10,
                **flags,
            }
        )

    async def start(self, **flags):
        readiness = Readiness()
        manager = running_manager(self.settings(**flags), readiness)
        self.manager = await self._running.enter_async_context(manager)
        await eventually(lambda: readiness.ready)
        if self.runtime.socket.exists():
            await eventually(lambda: self.runtime.connected)
        await self.manager.update_allocated_resources()
        await eventually(self.report)

    async def stop(self):
        await self._running.aclose()
        self.runtime.hang_up()

    async def restart(self, **flags):
        await self.stop()
        await self.start(**flags)

    async def report(self):
        report = (await read_report(self.run_dir, "orm")).report
        return report and report.placements

    async def attention(self):
        """Each item as its kind and message."""
        report = (await read_report(self.run_dir, "orm")).report
        return [f"{each.kind}: {each.message}" for each in report.attention]

    async def faults(self):
        """Why the service is degraded, or an empty string."""
        return "\n".join(each for each in await self.attention() if "service-degraded: " in each)

    async def until_fault(self, words):
        async def said():
            return words in await self.faults()

        await eventually(said)

    async def until_no_fault(self):
        async def well():
            return not await self.faults()

        await eventually(well)

    async def reported(self, pod):
        return next((each for each in (await self.report()).pods if each.pod.uid == pod.uid), None)

    async def add(self, *containers, init=(), namespace="default", metadata=None, **spec):
        """A pod with its sandbox, and no container yet."""
        name = f"pod-{uuid.uuid4().hex[:8]}"
        manifest = {
            "metadata": {"name": name, "namespace": namespace, **(metadata or {})},
            "spec": {
                "nodeName": self.name,
                "containers": containers,
                "initContainers": init,
                **spec,
            },
        }
        if self.kube:
            manifest = await self.kube.create(PODS, manifest)
        else:
            manifest["metadata"]["uid"] = str(uuid.uuid4())
        return await self.runtime.add_pod(manifest)

    async def run(self, cpu=None, *, metadata=None, namespace="default", **resources):
        """A pod whose one container, "main", runs."""
        pod = await self.add(
            container("main", cpu, **resources), metadata=metadata, namespace=namespace
        )
        await pod.run("main")
        return pod

    async def set_status(self, pod, **status):
        await self.kube.patch(
            PODS, pod.name, {"status": status}, namespace="default", subresource="status"
        )

    async def show_running(self, pod):
        """As kubelet does once the containers have started."""
        statuses = [
            {"name": name, "containerID": f"fake://{each.id}", "state": {"running": {}}}
            for name, each in pod.containers.items()
        ]
        await self.set_status(pod, phase="Running", containerStatuses=statuses)

    async def delete(self, pod):
        await self.force_delete(pod)
        await pod.remove()

    async def force_delete(self, pod):
        if self.kube:
            path = PODS.path(pod.name, namespace=pod.spec.metadata.namespace)
            await self.kube.request("DELETE", path, body={"gracePeriodSeconds": 0})


@asynccontextmanager
async def orm_node(folder, *, nri=True, **options):
    node = OrmNode(folder, **options)
    if nri:
        await node.runtime.listen()
    async with node.kubelet.serving():
        try:
            yield node
        finally:
            await node.stop()
            node.runtime.close()
