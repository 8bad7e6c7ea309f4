"""`bayplan status` on a node, from its sockets."""

import asyncio
import json
import re
from contextlib import aclosing

import grpc
import pytest
import yaml

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.informer.v1 import informer_pb2_grpc
from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN
from bayplan.cli.access import Access, CommandError
from bayplan.cli.nodes.reading import from_informer, read_nodes, read_this_node
from bayplan.cli.output import Format
from bayplan.cli.screen import Screen
from bayplan.cli.status.view import cluster_view, node_view, status_data
from bayplan.common.reports.view import STALE
from bayplan.common.version import VERSION
from bayplan.informer.client import Informer
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import (
    bayplan_process,
    node_reports,
    placement,
    placements,
    run_bayplan,
    wire_node,  # noqa: F401
)
from testkit.waiting import eventually

ESCAPES = "\x1b]0;owned\x07\x9b2J[red]\u202e"


@pytest.fixture
async def busy(node):
    gpus = [devices("vendor.com/gpu", f"gpu{n}", numa=n) for n in range(2)]
    broken = Device(
        resource="example.com/tty", id="tty0", door=DOOR_DEVICE_PLUGIN, health_reason="unplugged"
    )
    node.kubelet.totals.devices.extend(gpus)
    node.kubelet.allocate(listed_pod("idle"))
    node.kubelet.allocate(listed_pod("trainer", gpus[1], namespace="ml"))
    await node.publish("device-plugin", DevicesReport(devices=[broken]))
    await node.publish("orm", placements(placement("trainer", [4, 5], namespace="ml", node=1)))
    await node.start_podresources()
    return node


@pytest.fixture
def shown(capsys):
    def show(view):
        capsys.readouterr()
        Screen(Format.TABLE, watch=False).show(None, view)
        return re.sub(" +", " ", capsys.readouterr().out)

    return show


async def test_json_has_the_documented_shape(busy):
    done = await run_bayplan("status", "-o", "json", f"--run-dir={busy.run_dir}", home=busy.folder)
    idle = {"name": "main", "cpus": [], "memory_nodes": [], "devices": []}
    gpu = {"resource": "vendor.com/gpu", "id": "gpu1"}
    trainer = {"name": "main", "cpus": [4, 5], "memory_nodes": [1], "devices": [gpu]}
    pods = [
        {"namespace": "default", "name": "idle", "containers": [idle]},
        {"namespace": "ml", "name": "trainer", "containers": [trainer]},
    ]
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"nodes": [{"name": busy.name, "pods": pods}]}


async def test_the_cluster_at_a_glance(busy, shown):
    nodes = [await read_this_node(busy.run_dir)]
    text = shown(cluster_view(nodes, None, wide=False))
    assert (
        "2/6 example.com/tty 0/1 (1 unhealthy), vendor.com/gpu 1/2 not deployed: dra-driver" in text
    )
    assert f"ml trainer main {busy.name} 4-5 1 vendor.com/gpu: gpu1\n" in text
    assert "idle" not in text
    wide = shown(cluster_view(nodes, None, wide=True))
    assert "gpu1 (NUMA 1) uid" in wide
    assert f"default idle main {busy.name} shared any" in wide
    assert "No pod in namespace other" in shown(cluster_view(nodes, "other", wide=False))
    assert [pod["name"] for pod in status_data(nodes, "ml")["nodes"][0]["pods"]] == ["trainer"]


async def test_the_picture_marks_each_cpu_and_device_with_its_holder(busy, shown):
    text = shown(node_view(await read_this_node(busy.run_dir), None, wide=False))
    first, second = text.split("NUMA node 1")
    assert "[0r,1r] [2,3]" in first
    assert "vendor.com/gpu gpu0 " in first
    for part in ("[4A,5A] [6,7]", "gpu1:A", "A ml/trainer", "tty0(unhealthy)", "tty0 unplugged"):
        assert part in second


async def test_stale_and_missing_reports_are_marked(busy, shown):
    await busy.stop("orm")

    async def marked():
        node = await read_this_node(busy.run_dir)
        return node.holdings.sources["orm"] == STALE and node

    text = shown(node_view(await eventually(marked), None, wide=False))
    assert "STALE: orm" in text
    assert "orm is stale: what is shown is its last word" in text

    alone = node_reports(placements=placements(placement("trainer", [4])))
    text = shown(node_view(alone, None, wide=False))
    assert "podresources has no report" in text
    assert "[4A,5]" in text

    blind = from_informer([NodeState(name="n", reports=[{"service": "orm"}])])
    assert "UNKNOWN: orm" in shown(cluster_view(blind, None, wide=False))


@pytest.mark.parametrize("colour", [{"FORCE_COLOR": "1"}, {"FORCE_COLOR": "1", "NO_COLOR": "1"}])
async def test_text_from_pods_and_devices_cannot_steer_the_terminal(node, colour):
    odd = Device(resource=ESCAPES, id=ESCAPES, health_reason=ESCAPES, door=DOOR_DEVICE_PLUGIN)
    node.kubelet.allocate(listed_pod(ESCAPES, devices(ESCAPES, ESCAPES), namespace=ESCAPES))
    await node.publish("device-plugin", DevicesReport(devices=[odd]))
    await node.publish("orm", placements(topology_policy=ESCAPES))
    await node.start_podresources()
    done = await run_bayplan(
        "status", node.name, f"--run-dir={node.run_dir}", home=node.folder, COLUMNS="400", **colour
    )
    assert r"\x1b]0;owned\x07\x9b2J[red]\u202e" in done.stdout
    assert re.sub(r"\x1b\[[0-9;]*m|\n", "", done.stdout).isprintable()
    assert bool(re.search(r"\x1b\[(\d+;)*3\dm", done.stdout)) == ("NO_COLOR" not in colour)


async def test_watch_prints_again_at_a_change(busy):
    command = ["status", "--watch", "-o", "yaml", "-n", "new", f"--run-dir={busy.run_dir}"]
    async with bayplan_process(*command, home=busy.folder) as process, asyncio.timeout(90):
        before = await process.stdout.readuntil(b"pods: []\n")
        busy.kubelet.allocate(listed_pod("late", namespace="new"))
        after = await process.stdout.readuntil(b"devices: []\n")
    documents = list(yaml.safe_load_all(before + after))
    assert [[pod["name"] for pod in each["nodes"][0]["pods"]] for each in documents] == [
        [],
        ["late"],
    ]


async def test_another_nodes_name_is_refused_on_a_node(busy):
    with pytest.raises(CommandError, match=f"this is node {busy.name}; only the informer knows x"):
        await anext(read_nodes(Access(local=True, run_dir=busy.run_dir), "x"))


async def test_without_an_informer_a_node_shows_itself_unless_a_cluster_is_named(busy, api_server):
    command = ["status", "-o", "json", f"--run-dir={busy.run_dir}"]
    found, named = await asyncio.gather(
        run_bayplan(*command, home=busy.folder, KUBECONFIG=str(api_server.kubeconfig)),
        run_bayplan(*command, f"--kubeconfig={api_server.kubeconfig}", home=busy.folder),
    )
    assert json.loads(found.stdout)["nodes"][0]["name"] == busy.name
    assert "showing this node alone" in found.stderr
    assert (named.returncode, named.stdout) == (1, "")
    assert named.stderr == "bayplan: the informer is not deployed in namespace bayplan-system\n"


async def test_with_neither_a_cluster_nor_sockets_it_says_what_to_do(short_tmp):
    done = await run_bayplan("status", f"--run-dir={short_tmp}", home=short_tmp)
    assert done.returncode == 1
    assert "pass --kubeconfig" in done.stderr


async def test_an_unknown_context_is_named(short_tmp, api_server):
    flags = [f"--kubeconfig={api_server.kubeconfig}", "--context=elsewhere"]
    done = await run_bayplan("status", *flags, home=short_tmp)
    assert done.returncode == 2
    assert "elsewhere" in done.stderr


async def test_version(short_tmp):
    assert (await run_bayplan("--version", home=short_tmp)).stdout == f"bayplan {VERSION}\n"


async def test_a_slow_watch_skips_to_the_newest_state(short_tmp):
    count, all_sent = 200, asyncio.Event()

    class Busy(informer_pb2_grpc.InformerServiceServicer):
        async def WatchNodes(self, request, context):
            yield api.WatchNodesResponse(type=api.EVENT_TYPE_SYNCED)
            for number in range(count):
                yield api.WatchNodesResponse(
                    type=api.EVENT_TYPE_UPDATED, node={"name": str(number)}
                )
            all_sent.set()
            await asyncio.Future()

    server, address, shown = grpc.aio.server(), f"unix:{short_tmp}/informer", []
    informer_pb2_grpc.add_InformerServiceServicer_to_server(Busy(), server)
    server.add_insecure_port(address)
    await server.start()
    async with (
        grpc.aio.insecure_channel(address) as channel,
        aclosing(Informer(channel, "token").watch()) as states,
    ):
        while count not in shown:
            shown.append(len(await anext(states)))
            await all_sent.wait()
    await server.stop(None)
    assert len(shown) < count / 2
