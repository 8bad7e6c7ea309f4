"""Informers to test, the objects that they watch, and a caller."""

import asyncio
import secrets
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
import httpx2 as httpx

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.informer.v1.informer_pb2_grpc import InformerServiceStub
from bayplan.api.report.v1.report_pb2 import Report, Revision
from bayplan.common.flags import parse_flags
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.readiness import Readiness
from bayplan.common.reports.view import NODE_SERVICES
from bayplan.informer.__main__ import service
from bayplan.informer.objects import DEVICES, NODE_METRICS, NODE_SLOS, TOPOLOGIES
from bayplan.informer.server.settings import Settings
from bayplan.sandbox.options import INFORMER_PORT
from testkit.processes import free_port, running, service_command
from testkit.waiting import eventually, wait_for

NAMESPACE = "bayplan-system"
COMPONENTS = Path(__file__).parents[2] / "deploy/components"
_SERVICE_OF = {
    "devices": "device-plugin",
    "claims": "dra-driver",
    "placements": "orm",
    "holdings": "podresources",
}
DIRECT_KUBELETS = f"""
apiVersion: v1
kind: ServiceAccount
metadata: {{name: kubelet-reader, namespace: {NAMESPACE}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{name: kubelet-reader}}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kubelet-reader]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{name: kubelet-reader}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kubelet-reader}}
subjects: [{{kind: ServiceAccount, name: bayplan-informer, namespace: {NAMESPACE}}}]
"""
"""The API server passes nothing on to loopback, so kubelets there are called directly."""


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def install_crds(cluster, definitions=None):
    """By default the shipped stand-ins, which accept any content."""
    cluster.apply(definitions or (COMPONENTS / "crds/definitions.yaml").read_text())
    resources = (DEVICES, NODE_METRICS, NODE_SLOS, TOPOLOGIES)
    wait_for(lambda: all(cluster.read(resource.path()) for resource in resources))


async def add_node(kube, name, *, kubelet=None, **metadata):
    """Without a kubelet, the node has no address."""
    status = kubelet and {
        "addresses": [{"type": "InternalIP", "address": kubelet.address}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port}},
    }
    return await kube.create(NODES, {"metadata": {"name": name, **metadata}, "status": status})


async def add_pod(kube, node, name, *, container=None, spec=None, **metadata):
    containers = [{"name": "main", "image": "busybox", **(container or {})}]
    body = {
        "metadata": {"name": name, "namespace": "default", **metadata},
        "spec": {
            "nodeName": node,
            "containers": containers,
            "terminationGracePeriodSeconds": 0,
            **(spec or {}),
        },
    }
    return await kube.create(PODS, body)


def report(node, counter=1, **body):
    """`body` is one of devices, claims, placements or holdings."""
    (kind,) = body
    revision = Revision(epoch=1, counter=counter)
    return Report(node=node, service=_SERVICE_OF[kind], revision=revision, **body)


def token_for(cluster, account="bayplan-cli", *, audience="bayplan-informer"):
    path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
    reply = cluster.call("POST", path, {"spec": {"audiences": [audience] if audience else []}})
    assert reply.is_success, reply.text
    return reply.json()["status"]["token"]


class Caller:
    def __init__(self, channel, token):
        self.channel = channel
        self.stub = InformerServiceStub(channel)
        self.options = {"metadata": [("authorization", f"Bearer {token}")] if token else []}

    async def get(self, name):
        request = api.GetNodeRequest(name=name)
        return (await self.stub.GetNode(request, timeout=30, **self.options)).node

    async def until(self, name, condition=lambda state: True, *, within=30):
        """The node's state, once it has synced and meets the condition."""

        async def check():
            try:
                state = await self.get(name)
            except grpc.aio.AioRpcError as error:
                raise AssertionError(error.details()) from None
            assert state.has_synced, state
            assert condition(state), state
            return state

        return await eventually(check, within=within)

    async def pages(self, size=0):
        pages = []
        while not pages or pages[-1].next_page_token:
            token = pages[-1].next_page_token if pages else ""
            request = api.ListNodesRequest(page_size=size, page_token=token)
            pages.append(await self.stub.ListNodes(request, timeout=60, **self.options))
        return pages

    async def list(self):
        return {node.name: node for page in await self.pages() for node in page.nodes}

    def watch(self, name="", **fields):
        return self.stub.WatchNodes(api.WatchNodesRequest(name=name, **fields), **self.options)

    @asynccontextmanager
    async def following(self, name="", **fields):
        """Gives a Subscriber whose snapshot is complete."""
        subscriber, call = Subscriber(), self.watch(name, **fields)
        task = asyncio.create_task(subscriber.read(call))
        try:
            await eventually(lambda: subscriber.synced or (task.done() and task.result()))
            yield subscriber
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


class Subscriber:
    def __init__(self):
        self.events = []
        self.nodes = {}
        self.synced = False

    async def read(self, call):
        async for event in call:
            self.events.append(event)
            if event.type == api.EVENT_TYPE_SYNCED:
                self.synced = True
            elif event.type == api.EVENT_TYPE_DELETED:
                del self.nodes[event.node.name]
            else:
                self.nodes[event.node.name] = event.node

    def pods(self, node):
        return {pod.name for pod in self.nodes[node].pods}


@asynccontextmanager
async def calling(port, ca_file, token, *, options=()):
    credentials = grpc.ssl_channel_credentials(ca_file.read_bytes())
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
    async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        caller = Caller(channel, token)
        caller.port, caller.address = port, f"127.0.0.1:{port}"
        yield caller


def calling_sandbox(node):
    return calling(node.forward(INFORMER_PORT), node.pki / "ca.crt", token_for(node.cluster))


class Informers:
    """Starts informers with their shipped rights. Each is given as a caller that may read it."""

    def __init__(self, api_server):
        self.api_server = api_server
        self.pki = api_server.pki
        self.kubeconfig = api_server.kubeconfig_for("informer")
        self.token = token_for(api_server)
        api_server.grant_rights(NODE_SERVICES)
        api_server.apply(DIRECT_KUBELETS)
        for name in ("informer", "simulated-kubelet"):
            api_server.authority.issue(
                name, hosts=["127.0.0.1", f"bayplan-informer.{NAMESPACE}.svc"]
            )

    @asynccontextmanager
    async def in_process(self, *flags, ready=True):
        port, readiness = free_port(), Readiness()
        settings = parse_flags(Settings, self._flags(port, flags), environment={})
        async with service(settings, readiness), self.calling(port) as caller:
            await eventually(lambda: readiness.ready or not ready, within=60)
            caller.readiness = readiness
            yield caller

    @asynccontextmanager
    async def as_process(self, *flags, within=90, port=None, **options):
        """The caller also has `process`, `log` and `metric`."""
        port, http_port = port or free_port(), free_port()
        command = [*service_command("informer"), *self._flags(port, flags)]
        log = self.pki.parent / f"informer-{port}.log"
        web = httpx.AsyncClient(base_url=f"http://127.0.0.1:{http_port}", trust_env=False)

        async def is_ready():
            if process.poll() is not None:
                raise RuntimeError(log.read_text())
            with suppress(httpx.HTTPError):
                return (await web.get("/readyz")).is_success
            return False

        async def metric(name, label=""):
            lines = (await web.get("/metrics", timeout=30)).text.splitlines()
            series = (line for line in lines if line.startswith((f"{name} ", f"{name}{{")))
            return sum(float(line.split()[-1]) for line in series if label in line)

        with running(
            [*command, f"--http-address=127.0.0.1:{http_port}"], log=log, **options
        ) as process:
            async with web, self.calling(port) as caller:
                await eventually(is_ready, within=within)
                caller.process, caller.log, caller.metric = process, log, metric
                yield caller

    def calling(self, port, token=None, **options):
        return calling(port, self.pki / "ca.crt", self.token if token is None else token, **options)

    def _flags(self, port, flags):
        return [
            f"--kubeconfig={self.kubeconfig}",
            f"--namespace={NAMESPACE}",
            f"--kubelet-service-account={NAMESPACE}/kubelet-reader",
            f"--listen-address=127.0.0.1:{port}",
            f"--tls-cert-file={self.pki}/informer.crt",
            f"--tls-key-file={self.pki}/informer.key",
            *flags,
        ]
