"""Plays the scheduler and kubelet for an ORM in mode claims."""

import uuid
from contextlib import asynccontextmanager

from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import NODES
from bayplan.common.rpc.channel import unix_channel
from bayplan.dra.api import ResourceApi
from bayplan.node.claims import includes, requests_used
from bayplan.wire import dra_v1_pb2 as dra
from bayplan.wire.dra_v1_pb2_grpc import DRAPluginStub
from bayplan.wire.pluginregistration_v1_pb2 import RegistrationStatus
from bayplan.wire.pluginregistration_v1_pb2_grpc import RegistrationStub
from testkit.fake_runtime import RefusedError
from testkit.orm_node import container, orm_node
from testkit.waiting import eventually

DRIVER, API = "cpus.bayplan.dev", ResourceApi("v1")


@asynccontextmanager
async def claims_node(folder, kube, api_server):
    """The ORM is not started yet."""
    async with orm_node(folder, kube=kube) as node:
        await kube.create(NODES, {"metadata": {"name": node.name}})
        node.kubeconfig = api_server.kubeconfig_for("orm", node=node.name)
        node.configure("claims")
        async with Supervisor() as tasks:
            node.registrar = tasks.start("kubelet", lambda: accept_drivers(node))
            yield node


async def accept_drivers(node):
    socket = node.kubelet.layout.plugins_registry / f"{DRIVER}-reg.sock"
    with SocketWatcher() as sockets:
        while True:
            found = await sockets.present(socket)
            async with unix_channel(socket) as channel:
                accepted = RegistrationStatus(plugin_registered=True)
                await RegistrationStub(channel).NotifyRegistrationStatus(accepted)
            await sockets.changed(socket, found)


def user(name="main", cpu=None, *requests, **fields):
    """A container that names these requests of the pod's claim, or else all of it."""
    uses = [{"name": "own", "request": each} for each in requests] or [{"name": "own"}]
    return container(name, cpu, claims=uses, **fields)


async def schedule(node, *containers, shares=None, init=(), resources=None, **requests):
    """A pod and its allocated claim. Each request is a NUMA node and amounts, or a result."""
    name = shares.claim["name"] if shares else f"claim-{uuid.uuid4().hex[:8]}"
    entries = [{"name": "own", "resourceClaimName": name}]
    pod = await node.add(*containers, init=init, resourceClaims=entries, resources=resources)
    consumers = [{"resource": "pods", "name": p.name, "uid": p.uid} for p in (shares, pod) if p]
    status = {"reservedFor": consumers}
    if not shares:
        wanted = [{"name": each, "exactly": {"deviceClassName": DRIVER}} for each in requests]
        metadata = {"name": name, "namespace": "default"}
        await node.kube.create(
            API.claims, {"metadata": metadata, "spec": {"devices": {"requests": wanted}}}
        )
        results = [result(node, request, given) for request, given in requests.items()]
        status["allocation"] = {"devices": {"results": results}}
    claim = await node.kube.patch(
        API.claims, name, {"status": status}, namespace="default", subresource="status"
    )
    pod.claim = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
    return pod


def result(node, request, given):
    if not isinstance(given, dict):
        numa_node, cpus, *rest = given
        given = {
            "driver": DRIVER,
            "device": f"numa-{numa_node}",
            "shareID": str(uuid.uuid4()),
            "consumedCapacity": {"cpu": str(cpus), "memory": "0"} | dict(*rest),
        }
    return {"request": request, "pool": node.name, **given}


async def call(node, method, pod):
    socket = node.kubelet.layout.plugins / DRIVER / "dra.sock"
    await eventually(socket.exists)
    async with unix_channel(socket) as channel:
        request = getattr(dra, f"{method}Request")(claims=[pod.claim])
        reply = await getattr(DRAPluginStub(channel), method)(request, timeout=45)
    return reply.claims[pod.claim["uid"]]


async def prepare(node, pod):
    reply = await call(node, "NodePrepareResources", pod)
    if reply.error:
        raise RefusedError(reply.error)
    for each in pod.spec.all_containers:
        used = requests_used(pod.spec, each.name).get(pod.claim["name"], ())
        given = (d for d in reply.devices if includes(used, d.request_names[0]))
        pod.cdi_names[each.name] = [name for device in given for name in device.cdi_device_ids]
    await guard_in_place(node)
    await eventually(lambda: not node.manager.report().claims_obstacle)
    return pod


async def guard_in_place(node):
    await eventually(lambda: list(node.runtime.cdi_root.glob("*.json")))


async def run(node, numa_node, cpus):
    pod = await prepare(node, await schedule(node, user(cpu=cpus), cpus=(numa_node, cpus)))
    await pod.run("main")
    return pod


async def published(node):
    fields = f"spec.nodeName={node.name},spec.driver={DRIVER}"
    slices = (await node.kube.list_all(API.slices, Json, fields=fields)).items
    return {device["name"]: device for each in slices for device in each["spec"]["devices"]}


async def until_offered(node, *cpus):
    async def offered():
        devices = await published(node)
        found = {name: int(each["capacity"]["cpu"]["value"]) for name, each in devices.items()}
        assert found == {f"numa-{index}": count for index, count in enumerate(cpus) if count}
        return True

    await eventually(offered)
