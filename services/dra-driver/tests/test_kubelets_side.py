import asyncio
import json
import shutil
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.files import is_served
from bayplan.common.flags import parse_flags
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import PODS
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_sync import ANNOTATION
from bayplan.common.rpc.channel import unix_channel
from bayplan.dra.kubelet.sockets import Sockets
from bayplan.dra_driver import Settings
from bayplan.wire import (
    dra_health_v1_pb2,
    dra_health_v1_pb2_grpc,
    dra_health_v1alpha1_pb2,
    dra_health_v1alpha1_pb2_grpc,
    dra_v1alpha3_pb2,
    dra_v1alpha3_pb2_grpc,
)
from bayplan.wire import pluginregistration_v1_pb2 as registration
from bayplan.wire.pluginregistration_v1_pb2_grpc import RegistrationStub
from testkit.dra import DRIVER, SERIAL, serial, uid_of, wire_claims
from testkit.waiting import eventually, stays_async

POD_UID = "0b8f6f0e-5d1c-4c59-9d0a-3f1b2c4d5e6f"


async def register(sockets, *, error=""):
    async with unix_channel(sockets.registration) as channel:
        stub = RegistrationStub(channel)
        info = await stub.GetInfo(registration.InfoRequest(), timeout=10)
        status = registration.RegistrationStatus(plugin_registered=not error, error=error)
        await stub.NotifyRegistrationStatus(status, timeout=10)
    return info


def served(sockets):
    return is_served(sockets.endpoint) and is_served(sockets.registration)


async def next_matching(stream, view, expected):
    async for message in stream:
        if view(message) == expected:
            return message
    raise AssertionError("the stream ended")


async def test_it_is_ready_once_kubelet_has_accepted_it(rig, driver):
    assert not driver.readiness.ready
    await register(driver.sockets, error="no handler")
    await eventually(lambda: "no handler" in " ".join(driver.readiness.outstanding.value))

    info = await register(driver.sockets)
    assert (info.type, info.name) == ("DRAPlugin", DRIVER)
    assert info.endpoint == str(rig.folder / "k/plugins" / DRIVER / "dra.sock")
    assert info.supported_versions[:2] == ["v1.DRAPlugin", "v1beta1.DRAPlugin"]
    await eventually(lambda: driver.readiness.ready)


async def test_with_an_empty_inventory_it_is_ready_and_offers_nothing(rig):
    async with rig.driver(config=None) as driver:
        assert driver.readiness.ready
        report = await rig.report()
        assert (report.driver, list(report.devices), await rig.slices()) == (DRIVER, [], [])
    assert not list(rig.folder.glob("k/**/*.sock"))


async def test_its_sockets_come_back(rig, driver):
    for remove in (
        driver.sockets.registration.unlink,
        driver.sockets.endpoint.unlink,
        lambda: shutil.rmtree(rig.folder / "k"),
    ):
        remove()
        await eventually(lambda: served(driver.sockets))
    assert (await register(driver.sockets)).name == DRIVER


@pytest.mark.parametrize("ids", [("", ""), ("old", "new")], ids=["same names", "own names"])
@pytest.mark.parametrize("leaver", [0, 1])
async def test_the_surviving_instance_keeps_its_sockets_and_takes_over(rig, ids, leaver):
    async with AsyncExitStack() as first, AsyncExitStack() as second:
        for stack, instance_id in zip((first, second), ids, strict=True):
            await stack.enter_async_context(rig.driver(instance_id=instance_id))
        await (first, second)[leaver].aclose()

        survivor = rig.sockets(ids[1 - leaver])
        await eventually(lambda: served(survivor))
        await stays_async(lambda: served(survivor), during=0.3)
        assert set(rig.folder.glob("k/**/*.sock")) == {survivor.endpoint, survivor.registration}
        (rig.dev / "ttyS2").touch()
        await rig.until_published(*map(serial, range(3)))


async def test_a_killed_instances_sockets_are_cleared_away(rig):
    killed = rig.sockets("killed")
    killed.make_folders()
    other_drivers = killed.registration.with_name(f"{DRIVER}-two-reg.sock")
    for path in (killed.endpoint, killed.registration, other_drivers):
        path.touch()
    async with rig.driver():
        await eventually(lambda: not killed.endpoint.exists())
    assert list(rig.folder.glob("k/**/*.sock")) == [other_drivers]


def test_socket_names_fit_whatever_the_drivers_name():
    layout = KubeletLayout(Path("/var/lib/kubelet"))
    usual = Sockets.of_instance(layout, DRIVER, POD_UID)
    assert usual.registration.name == f"{DRIVER}-{POD_UID}-reg.sock"
    one, other = (Sockets.of_instance(layout, "d" * 63, id_) for id_ in (POD_UID, POD_UID[::-1]))
    paths = {one.endpoint, one.registration, other.endpoint, other.registration}
    assert len(paths) == 4
    assert all(len(str(path)) <= 107 for path in paths)
    with pytest.raises(ConfigError, match="too long"):
        Sockets.of_instance(KubeletLayout(Path("/" + "k" * 100)), DRIVER, "")


@pytest.mark.parametrize(
    "flag",
    ["--driver-name=Upper", "--driver-name=1st.io", "--instance-id=../x", "--hook-timeout=0"],
)
def test_a_bad_flag_is_named(flag):
    with pytest.raises(ConfigError, match=flag.partition("=")[0]):
        parse_flags(Settings, [flag], environment={})


@pytest.mark.parametrize(
    ("wire", "stubs"),
    [
        (dra_health_v1_pb2, dra_health_v1_pb2_grpc),
        (dra_health_v1alpha1_pb2, dra_health_v1alpha1_pb2_grpc),
    ],
    ids=["v1", "v1alpha1"],
)
async def test_a_held_device_that_is_unplugged_is_unhealthy_and_its_pod_is_told(rig, wire, stubs):
    def healthy(message):
        return {each.device.device_name: each.health == wire.HEALTHY for each in message.devices}

    pod = await rig.pod("user", ["port"], started=True)
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(serial(0), name="port", pods=[pod]))
        call = stubs.DRAResourceHealthStub(driver.channel).NodeWatchResources
        stream = aiter(call(wire.NodeWatchResourcesRequest(), timeout=30))
        await next_matching(stream, healthy, {serial(0): True, serial(1): True})

        (rig.dev / "ttyS0").unlink()
        message = await next_matching(stream, healthy, {serial(0): False, serial(1): True})
        assert message.devices[-1].message == "it is no longer present"

        async def told():
            events = await rig.events("DeviceFailed")
            return events.keys() == {"Pod", "ResourceClaim"} and "ttyS0" in events["Pod"]

        await eventually(told)
        (rig.dev / "ttyS0").touch()
        await next_matching(stream, healthy, {serial(0): True, serial(1): True})
        await eventually(lambda: rig.events("DeviceRecovered"))


async def test_kubelet_1_30_gets_a_live_stream_and_1_31_a_clear_refusal(rig):
    def names(message):
        return [each.name for model in message.resources for each in model.namedResources.instances]

    rig.offer(SERIAL | {"attributes": {"pciBusID": "0000:01:00.0"}})
    async with rig.driver() as driver:
        stub = dra_v1alpha3_pb2_grpc.NodeStub(driver.channel)
        request = dra_v1alpha3_pb2.NodeListAndWatchResourcesRequest()
        stream = aiter(stub.NodeListAndWatchResources(request, timeout=30))
        await next_matching(stream, names, [serial(0), serial(1)])
        (rig.dev / "ttyS0").unlink()
        [model] = (await next_matching(stream, names, [serial(1)])).resources
        attributes = model.namedResources.instances[0].attributes
        assert {each.name: each.attributeValue.string for each in attributes} == {
            "resource": "example.com/serial",
            "id": "ttyS1",
            "pci-bus-id": "0000:01:00.0",
            "path": "/dev/ttyS1",
        }

        claim = await rig.claim(serial(1))
        request = dra_v1alpha3_pb2.NodePrepareResourcesRequest(claims=wire_claims([claim]))
        assert "1.31" in (await stub.NodePrepareResources(request)).claims[uid_of(claim)].error


@pytest.mark.parametrize(
    ("version", "served_versions", "advice"),
    [
        ("v1.31.4", ["v1alpha3"], "upgrade to 1.32"),
        ("v1.31.4", [], "upgrade to 1.32"),
        ("v1.32.3", [], "DRA is off"),
        ("v1.33.1", ["v1alpha3"], "DRA is off"),
    ],
)
async def test_a_cluster_that_cannot_do_dra_is_told_so(rig, version, served_versions, advice):
    pages = {"/version": {"gitVersion": version}}
    if served_versions:
        pages["/apis/resource.k8s.io"] = {"versions": [{"version": v} for v in served_versions]}

    async def answer(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            status = "200 OK" if path in pages else "404 Not Found"
            body = json.dumps(pages.get(path, {}))
            writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}".encode())
            await writer.drain()

    claim = await rig.claim(serial(0))
    with closing(await asyncio.start_server(answer, "127.0.0.1", 0)) as server:
        config = json.loads(rig.kubeconfig.read_text())
        port = server.sockets[0].getsockname()[1]
        config["clusters"][0]["cluster"]["server"] = f"http://127.0.0.1:{port}"
        config["users"][0]["user"] = {"token": "unused"}
        rig.kubeconfig.write_text(json.dumps(config))
        async with rig.driver() as driver:
            assert advice in await driver.refusal(claim)
            await eventually(lambda: advice in " ".join(driver.readiness.outstanding.value))
            assert advice in " ".join(await rig.problems())
            rig.offer()
            await eventually(lambda: driver.readiness.ready)


async def test_kubelet_is_asked_to_retry_the_pods_that_wait_for_the_driver(rig):
    async def requests():
        pods = (await rig.kube.list_all(PODS, KubeObject, namespace=rig.name)).items
        stamps = {pod.metadata.name: pod.metadata.annotations.get(ANNOTATION) for pod in pods}
        return {name: stamp for name, stamp in stamps.items() if stamp}

    async def renewed(before):
        async def check():
            now = await requests()
            assert now.get("waiting") != before.get("waiting")
            return now

        return await eventually(check)

    claims = {}
    for name, device in {
        "foreign": {"device": "theirs", "driver": "other.example.com"},
        "running": serial(0),
        "unrefused": serial(1),
        "waiting": serial(0),
    }.items():
        pod = await rig.pod(name, [name], started=name == "running")
        claims[name] = await rig.claim(device, name=name, pods=[pod])

    async with rig.driver(act_as_node=True) as driver:
        await driver.prepare(claims["running"])
        assert not await requests()
        await register(driver.sockets)
        first = await renewed({})
        assert first.keys() == {"unrefused", "waiting"}
        await register(driver.sockets)  # As after a restart of kubelet.
        second = await renewed(first)

        await driver.refusal(claims["waiting"])
        await driver.unprepare(claims["running"])
        assert (await renewed(second))["unrefused"] == second["unrefused"]
