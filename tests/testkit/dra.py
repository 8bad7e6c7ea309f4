"""One node's DRA driver against a real API server. The test plays the scheduler and kubelet."""

import asyncio
import json
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import EVENTS, NODES, PODS, Resource
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.common.reports.reader import read_report
from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.server import serve_unix
from bayplan.dra.api import ResourceApi
from bayplan.dra.kubelet.sockets import Sockets
from bayplan.dra_driver import Settings, node_server
from bayplan.dra_driver.offer import device_name
from bayplan.hardware.device import Device
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.resource import Resource as InventoryResource
from bayplan.wire import dra_v1_pb2, podresources_v1_pb2
from bayplan.wire.dra_v1_pb2_grpc import DRAPluginStub
from testkit.waiting import eventually

DRIVER = "devices.bayplan.dev"
API = ResourceApi("v1")
NAMESPACES = Resource("", "v1", "namespaces")
CONFIG_MAPS = Resource("", "v1", "configmaps")
ADMIN_LABEL = {"resource.kubernetes.io/admin-access": "true"}


def inventory_text(*resources):
    listed = [{"expose": "dra", **resource} for resource in resources]
    return json.dumps(
        {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory", "resources": listed}
    )


def serial(number):
    """The DRA name of /dev/ttyS<number> in the rig's usual inventory."""
    return device_name("example.com/serial", f"ttyS{number}")


SERIAL = {"name": "example.com/serial", "paths": ["/dev/ttyS*"], "env": {"PORT": "{path}"}}
BOARD = device_name("example.com/board", "0")


@dataclass(frozen=True)
class BoardParameters:
    image: str = "default"
    clock: int = 100


@dataclass(eq=False)
class Board:
    """A source with hooks, whose behaviour a test sets."""

    parameters: ClassVar = BoardParameters
    calls: list = field(default_factory=list)
    failing: set = field(default_factory=set)
    hanging: set = field(default_factory=set)

    def scan(self, host):
        return [Device(id="0")]

    async def prepare(self, device, parameters):
        await self._call("prepare", parameters)
        return {"IMAGE": parameters.image}

    async def unprepare(self, device):
        await self._call("unprepare")

    async def _call(self, hook, *arguments):
        self.calls.append((hook, *arguments))
        while hook in self.hanging:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if hook in self.failing:
            raise OSError("the board does not answer")

    def inventory(self, *others, replicas=1):
        own = InventoryResource(
            name="example.com/board", expose="dra", source=self, replicas=replicas
        )
        return Inventory((own, *others))


def opaque(parameters, *, source="FromClaim", requests=(), driver=DRIVER):
    return {
        "source": source,
        "requests": list(requests),
        "opaque": {"driver": driver, "parameters": parameters},
    }


def wire_claims(claims):
    return [{key: c["metadata"][key] for key in ("namespace", "name", "uid")} for c in claims]


def uid_of(claim):
    return claim["metadata"]["uid"]


class KubeletsPods:
    """Kubelet's PodResources socket."""

    def __init__(self):
        self.pods = {}

    def run(self, claim, reply):
        name, namespace = claim["metadata"]["name"], claim["metadata"]["namespace"]
        devices = [{"cdi_devices": [{"name": n} for n in d.cdi_device_ids]} for d in reply.devices]
        held = {"claim_name": name, "claim_namespace": namespace, "claim_resources": devices}
        containers = [{"name": "main", "dynamic_resources": [held]}]
        self.pods[name] = {"name": name, "namespace": namespace, "containers": containers}

    async def List(self, request, context):
        return podresources_v1_pb2.ListPodResourcesResponse(pod_resources=self.pods.values())

    def serving(self, kubelet_dir):
        socket = KubeletLayout(kubelet_dir).pod_resources_socket
        socket.parent.mkdir(parents=True, exist_ok=True)
        service = podresources_v1_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
        return serve_unix(socket, {service: self}, grace=0)


@dataclass
class Instance:
    """A running driver, as kubelet reaches it."""

    sockets: Sockets
    channel: object
    readiness: Readiness | None = None
    server: object = None

    async def prepare_all(self, *claims):
        request = dra_v1_pb2.NodePrepareResourcesRequest(claims=wire_claims(claims))
        reply = await DRAPluginStub(self.channel).NodePrepareResources(request, timeout=45)
        assert set(reply.claims) == set(map(uid_of, claims))
        return [reply.claims[uid_of(claim)] for claim in claims]

    async def prepare(self, claim):
        [reply] = await self.prepare_all(claim)
        assert not reply.error, reply.error
        return reply

    async def refusal(self, claim):
        [reply] = await self.prepare_all(claim)
        assert reply.error
        assert not reply.devices
        return reply.error

    async def unprepare(self, *claims):
        request = dra_v1_pb2.NodeUnprepareResourcesRequest(claims=wire_claims(claims))
        reply = await DRAPluginStub(self.channel).NodeUnprepareResources(request, timeout=45)
        errors = {uid: entry.error for uid, entry in reply.claims.items()}
        assert errors == dict.fromkeys(map(uid_of, claims), "")


class Rig:
    """A node and a namespace of the same, unique, name, and that node's folders."""

    def __init__(self, api_server, kube, folder):
        self.api_server, self.kube, self.folder = api_server, kube, folder
        self.name = f"dra-{secrets.token_hex(4)}"
        self.config = folder / "inventory.json"
        self.cdi = folder / "cdi"
        self.dev = folder / "host/dev"
        self.records = folder / "state/dra-driver" / DRIVER / "claims"

    async def set_up(self, ports=2):
        self.dev.mkdir(parents=True)
        for number in range(ports):
            (self.dev / f"ttyS{number}").touch()
        self.offer(SERIAL)
        self.node = await self.kube.create(NODES, {"metadata": {"name": self.name}})
        metadata = {"name": self.name, "labels": ADMIN_LABEL}
        await self.kube.create(NAMESPACES, {"metadata": metadata})
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(self._account()))
        return self

    def _account(self):
        if not hasattr(self.api_server, "dra_account"):
            self.api_server.dra_account = self.api_server.kubeconfig_for("dra-driver").read_text()
        config = json.loads(self.api_server.dra_account)
        config["users"][0]["user"] = {"token": self.api_server.token("dra-driver", node=self.name)}
        return config

    def offer(self, *resources):
        scratch = self.config.with_suffix(".new")
        scratch.write_text(inventory_text(*resources))
        scratch.replace(self.config)

    async def store_inventory(self, text=None):
        """In the ConfigMap by which the admission policy knows the names. Rigs share it."""
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "bayplan-inventory"}}
        where = {"name": "bayplan-inventory", "namespace": "bayplan-system"}
        await self.kube.patch(CONFIG_MAPS, body=body, kind="apply", **where)
        data = {self.name: self.config.read_text() if text is None else text}
        await self.kube.patch(CONFIG_MAPS, body={"data": data}, **where)

    def flags(self):
        return {
            "config": self.config,
            "node_name": self.name,
            "kubeconfig": self.kubeconfig,
            "kubelet_dir": self.folder / "k",
            "sysroot": self.folder / "host",
            "state_dir": self.folder / "state",
            "run_dir": self.folder / "run",
            "cdi_root": self.cdi,
        }

    def arguments(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.flags().items()]

    def sockets(self, instance_id=""):
        return Sockets.of_instance(KubeletLayout(self.folder / "k"), DRIVER, instance_id)

    @asynccontextmanager
    async def driver(self, *, inventory=None, **flags):
        settings, readiness = Settings(**self.flags() | flags), Readiness()
        sockets = self.sockets(settings.instance_id)
        await self.store_inventory()
        async with AsyncExitStack() as stack:
            running = node_server(settings, readiness, inventory=inventory)
            server = await stack.enter_async_context(running)
            channel = await stack.enter_async_context(unix_channel(sockets.endpoint))
            yield Instance(sockets, channel, readiness, server)

    async def claim(self, *devices, name=None, config=(), pods=(), admin=False):
        """Allocated. A device is a name, or the fields of a result. Its requests are r0, r1, …"""
        wanted = {"deviceClassName": "any", **({"adminAccess": True} if admin else {})}
        results = [{"device": each} if isinstance(each, str) else each for each in devices]
        requests = [
            {"name": f"r{n}", "firstAvailable": [{"name": "best", **wanted}]}
            if "/" in result.get("request", "")
            else {"name": f"r{n}", "exactly": wanted}
            for n, result in enumerate(results)
        ]
        body = {
            "metadata": {"name": name or f"c-{secrets.token_hex(4)}", "namespace": self.name},
            "spec": {"devices": {"requests": requests}},
        }
        claim = await self.kube.create(API.claims, body)
        if not devices:
            return claim
        return await self.allocate(claim, results, config=config, pods=pods, admin=admin)

    async def allocate(self, claim, results, *, config=(), pods=(), admin=False):
        """Without `pods`, it is reserved for one of its own name that the API server lacks."""
        usual = {"driver": DRIVER, "pool": self.name, **({"adminAccess": True} if admin else {})}
        filled = [{"request": f"r{n}", **usual, **result} for n, result in enumerate(results)]
        here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.name]}]}
        claim["status"] = {
            "allocation": {
                "devices": {"results": filled, "config": list(config)},
                "nodeSelector": {"nodeSelectorTerms": [here]},
            },
            "reservedFor": [
                {"resource": "pods", "name": pod["metadata"]["name"], "uid": uid_of(pod)}
                for pod in pods or [claim]
            ],
        }
        return await self.kube.replace(API.claims, claim, subresource="status")

    async def deallocate(self, claim):
        return await self.kube.replace(API.claims, claim | {"status": {}}, subresource="status")

    async def delete(self, claim):
        await self.kube.delete(API.claims, claim["metadata"]["name"], namespace=self.name)

    async def pod(self, name, *containers, started=False):
        """Each container is a list of the names of its claims."""
        names = dict.fromkeys(claim for claims in containers for claim in claims)
        spec = {
            "nodeName": self.name,
            "terminationGracePeriodSeconds": 0,
            "resourceClaims": [{"name": each, "resourceClaimName": each} for each in names],
            "containers": [
                {"name": f"c{n}", "image": "i", "resources": {"claims": [{"name": c} for c in own]}}
                for n, own in enumerate(containers)
            ],
        }
        metadata = {"name": name, "namespace": self.name}
        pod = await self.kube.create(PODS, {"metadata": metadata, "spec": spec})
        if started:
            status = {"name": "c0", "containerID": "containerd://1", "image": "i", "imageID": "i"}
            pod["status"] = {"phase": "Running", "containerStatuses": [status]}
            pod = await self.kube.replace(PODS, pod, subresource="status")
        return pod

    async def slices(self):
        fields = f"spec.nodeName={self.name}"
        return (await self.kube.list_all(API.slices, Json, fields=fields)).items

    async def generations(self):
        return [each["spec"]["pool"]["generation"] for each in await self.slices()]

    async def published(self):
        """The devices of the pool by name; fails unless the pool is whole."""
        slices = await self.slices()
        pools = {json.dumps(each["spec"]["pool"]) for each in slices}
        assert len(pools) <= 1
        assert all(each["spec"]["pool"]["resourceSliceCount"] == len(slices) for each in slices)
        return {
            device["name"]: device for each in slices for device in each["spec"].get("devices", ())
        }

    async def until_published(self, *names):
        """As the scheduler sees it: a tainted device is as good as withdrawn."""

        async def matches():
            devices = await self.published()
            assert {name for name, each in devices.items() if "taints" not in each} == set(names)
            return True

        await eventually(matches)

    async def events(self, reason):
        """The message on each kind of object."""
        found = await self.kube.list_all(EVENTS, Json, namespace=self.name)
        return {
            e["involvedObject"]["kind"]: e["message"] for e in found.items if e["reason"] == reason
        }

    async def whole_report(self):
        async def read():
            return (await read_report(self.folder / "run", "dra-driver")).report

        return await eventually(read)

    async def report(self):
        return (await self.whole_report()).claims

    async def problems(self, kind="service-degraded"):
        return [each.message for each in (await self.whole_report()).attention if each.kind == kind]

    def spec_path(self, claim):
        return self.cdi / f"{DRIVER}-claim_{uid_of(claim)}.json"

    def container(self, *replies):
        """What a runtime would give a container with these devices: its variables and nodes."""
        known = {}
        for path in self.cdi.glob("*.json"):
            spec = json.loads(path.read_text())
            known |= {f"{spec['kind']}={d['name']}": d["containerEdits"] for d in spec["devices"]}
        env, nodes = {}, []
        for name in (n for reply in replies for d in reply.devices for n in d.cdi_device_ids):
            assert name in known
            env |= dict(entry.split("=", 1) for entry in known[name].get("env", ()))
            nodes += [n.get("hostPath", n["path"]) for n in known[name].get("deviceNodes", ())]
        return env, nodes
