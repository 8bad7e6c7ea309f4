"""bayplan as an operator runs it: the real images, applied to a sandbox from deploy/."""

import asyncio
import itertools
import json
import sys
from contextlib import asynccontextmanager, contextmanager

import grpc
import yaml

from bayplan.api.informer.v1 import informer_pb2, informer_pb2_grpc
from bayplan.common.cpulist import parse_cpulist
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import DEMO, INFORMER_PORT, NAMESPACE, PATIENCE, SERVICES
from testkit.images import build_images
from testkit.laptop import on_laptop
from testkit.manifests import DEPLOY, copy_of_deploy, helm, render
from testkit.processes import short_folder
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import eventually, wait_for

ROOT = DEPLOY.parent
DEMO_PODS = ("plugin-pod", "claim-pod", "pinned-pod")
CPUS = "sed -n 's/Cpus_allowed_list:\\s*//p' /proc/self/status"


class Deployment:
    """`deploy` is a copy of deploy/, to edit as an operator would."""

    def __init__(self, node, deploy):
        self.node = node
        self.deploy = deploy
        self.namespace = NAMESPACE
        self.inventory = deploy / "inventory/inventory.yaml"
        self.point_at("localhost", "test")

    def point_at(self, registry, tag):
        """What `make push` does once it has pushed."""
        pointer = self.deploy / "images/kustomization.yaml"
        script = ROOT / "build-support/name_images.py"
        run([sys.executable, script, pointer, registry, tag, *SERVICES])

    def kubectl(self, *arguments):
        return self.node.kubectl("--namespace", self.namespace, *arguments)

    def helm(self, *arguments):
        return helm(f"--namespace={self.namespace}", *arguments, kubeconfig=self.node.kubeconfig)

    def bayplan(self, *arguments):
        """As from a laptop: with only a kubeconfig. A failure is an assertion, for `wait_for`."""
        done = on_laptop(self.node, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def holders(self):
        """Each pod's first container as `bayplan status` shows it, with its `node`."""
        nodes = json.loads(self.bayplan("status", "-o", "json"))["nodes"]
        return {
            each["name"]: each["containers"][0] | {"node": node["name"]}
            for node in nodes
            for each in node["pods"]
        }

    def install(self, folder, *, within=90):
        """Returns when every workload in it is ready."""
        self.node.kubectl("apply", "--kustomize", self.deploy / folder)
        self.wait_for_workloads(render(self.deploy / folder), within=within)

    def wait_for_workloads(self, objects, *, within=90):
        for kind, name in objects:
            if kind in ("DaemonSet", "Deployment"):
                self.wait_rolled_out(kind, name, within=within)

    def remove(self, folder):
        self.node.kubectl("delete", "--ignore-not-found", "--kustomize", self.deploy / folder)
        self.wait_gone()

    def wait_gone(self):
        wait_for(lambda: not self.pods(), within=60 * PATIENCE)

    def uninstall(self, folder):
        self.node.run([self.deploy / "uninstall", self.deploy / folder])

    def wait_rolled_out(self, kind, name, *, within=90):
        """Every pod is of the newest template and ready, and the old ones have gone."""

        def rolled_out():
            self.keep_logs()
            path = f"/apis/apps/v1/namespaces/{self.namespace}/{kind.lower()}s/{name}"
            workload, pods = self.node.cluster.read(path), self.pods(name)
            status = workload["status"]
            wanted = workload["spec"].get("replicas", len(self.node.nodes))
            updated = status.get("updatedReplicas") or status.get("updatedNumberScheduled")
            assert status.get("observedGeneration") == workload["metadata"]["generation"], status
            assert updated == wanted == len(pods), (status, [each["status"] for each in pods])
            for each in pods:
                containers = each["status"].get("containerStatuses")
                assert containers, each["status"]
                assert containers[0]["ready"], containers
            return True

        wait_for(rolled_out, within=within * PATIENCE)

    def wait_ended(self, name):
        """Gives the last status of a pod in the default namespace."""

        def ended():
            status = self.node.read_pod(name)["status"]
            assert status["phase"] in ("Succeeded", "Failed"), status
            return status

        return wait_for(ended, within=120 * PATIENCE)

    def pods(self, name=""):
        """Those of one workload, or all of bayplan's."""
        label = f"app.kubernetes.io/name={name}" if name else "app.kubernetes.io/part-of=bayplan"
        path = f"/api/v1/namespaces/{self.namespace}/pods?labelSelector={label}"
        return self.node.cluster.read(path)["items"]

    def keep_logs(self):
        """Kubelet deletes a pod's log with the pod; hard links keep it among the sandbox's."""
        folders = [each.node.folder / "var-log/pods" for each in self.node.nodes]
        for log in (log for f in folders for log in f.glob(f"{self.namespace}_*/*/*.log")):
            kept = self.node.home / "logs" / f"{log.parents[1].name.split('_')[1]}.{log.name}"
            try:
                kept.hardlink_to(log)
            except (FileExistsError, FileNotFoundError):
                continue

    def cpus_of(self, name):
        return parse_cpulist(self.node.pod_exec(name, CPUS))

    def run_the_demo(self):
        """The demo's three pods, on the first node."""
        node = self.node
        for file in ("pods.yaml", "pinned-pod.yaml"):
            for each in yaml.safe_load_all((DEMO / file).read_text()):
                if each["kind"] == "Pod":
                    each["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node.name}
                node.apply(each)
        for name in DEMO_PODS:
            node.wait_running(name)
        assert node.pod_exec("plugin-pod", "stat -c %t:%T /dev/fuse") == "a:e5"
        assert node.pod_exec("claim-pod", "stat -c %t:%T /dev/net/tun") == "a:c8"
        [cpu] = self.cpus_of("pinned-pod")
        wait_for(lambda: cpu not in self.cpus_of("plugin-pod"))

        def reported():
            holders = self.holders()
            assert {*DEMO_PODS} <= holders.keys()
            assert [d["resource"] for d in holders["plugin-pod"]["devices"]] == ["example.com/fuse"]
            assert [d["resource"] for d in holders["claim-pod"]["devices"]] == ["example.com/tun"]
            return holders["pinned-pod"]["cpus"] == [cpu]

        wait_for(reported, within=60)


class Watcher:
    """One unbroken stream from the informer's Service, with the shipped CA and account."""

    def __init__(self, deployment):
        self._deployment = deployment
        self.nodes = {}

    async def __aenter__(self):
        node, namespace = self._deployment.node, self._deployment.namespace
        inside = f"/api/v1/namespaces/{namespace}"
        address = node.cluster.read(f"{inside}/services/bayplan-informer")["spec"]["clusterIP"]
        authority = node.cluster.read(f"{inside}/configmaps/bayplan-ca")["data"]["ca.crt"]
        token = self._deployment.kubectl(
            "create", "token", "bayplan-cli", "--audience=bayplan-informer"
        )
        self._channel = grpc.aio.secure_channel(
            f"127.0.0.1:{node.forward(INFORMER_PORT, address)}",
            grpc.ssl_channel_credentials(authority.encode()),
            [("grpc.ssl_target_name_override", f"bayplan-informer.{namespace}.svc")],
        )
        stream = informer_pb2_grpc.InformerServiceStub(self._channel).WatchNodes(
            informer_pb2.WatchNodesRequest(),
            metadata=[("authorization", f"Bearer {token.strip()}")],
            wait_for_ready=True,
        )
        self._following = asyncio.create_task(self._follow(stream))
        return self

    async def __aexit__(self, *_):
        self._following.cancel()
        await self._channel.close()

    async def _follow(self, stream):
        async for event in stream:
            self.nodes[event.node.name] = event.node

    def pods(self, node):
        if self._following.done():
            raise RuntimeError("the stream ended") from self._following.exception()
        return {each.name for each in self.nodes.get(node, informer_pb2.NodeState()).pods}


@asynccontextmanager
async def watching_churn(deployment):
    """Gives a function that replaces the pods of eight made-up nodes until its argument returns.

    One unbroken stream must show every round. The function gives the replicas that served the last.
    """
    node, rounds = deployment.node, itertools.count()
    others = [f"other-{number}" for number in range(8)]
    node.apply([{"apiVersion": "v1", "kind": "Node", "metadata": {"name": n}} for n in others])
    # The stream is to one of these replicas, which must therefore be the ones that stay.
    for replica in deployment.pods("bayplan-informer"):
        cost = "controller.kubernetes.io/pod-deletion-cost=1"
        deployment.kubectl("annotate", "pod", replica["metadata"]["name"], cost)

    def replace_pods(number):
        for name in others:
            tolerant = pod(f"{name}-{number}", nodeName=name, tolerations=[{"operator": "Exists"}])
            node.create_pod(tolerant)
            old = f"/api/v1/namespaces/default/pods/{name}-{number - 1}?gracePeriodSeconds=0"
            node.cluster.call("DELETE", old)

    async def see_one_round():
        number = next(rounds)
        await asyncio.to_thread(replace_pods, number)
        wanted = {name: {f"{name}-{number}"} for name in others}

        def seen():
            assert {name: watcher.pods(name) for name in others} == wanted
            return True

        await eventually(seen, within=40)

    async def see_churn_until(wait):
        waiting = asyncio.create_task(asyncio.to_thread(wait))
        while not waiting.done():
            await see_one_round()
            await asyncio.wait([waiting], timeout=0.5)
        await waiting
        await see_one_round()
        return {watcher.nodes[name].replica for name in others}

    async with Watcher(deployment) as watcher:
        yield see_churn_until
    node.kubectl("delete", "pods", "--all", "--force")
    node.kubectl("delete", "nodes", *others)


@contextmanager
def deploying(*, more_images=(), **options):
    """A sandbox that has the images, and nothing of bayplan running."""
    archive = build_images()
    # Kubelet otherwise takes a minute to bring a changed ConfigMap or Secret into a pod.
    options.setdefault("kubelet_config", {"syncFrequency": "3s"})
    with (
        short_folder() as folder,
        running_sandbox(services=[], cluster_network=True, **options) as node,
    ):
        for each in (archive, *more_images):
            node.import_image(each)
        yield Deployment(node, copy_of_deploy(folder))
