"""`bayplan status` on a node, from its sockets."""

import asyncio
import json
import re
from contextlib import aclosing
from functools import partial

import grpc
import pytest
import yaml

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.informer.v1 import informer_pb2_grpc
from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PodPlacement
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, DOOR_DRA, PodRef
from bayplan.cli.access import Access
from bayplan.cli.cluster import following
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.explain.lookup import pod_in_reports
from bayplan.cli.explain.story import explain_pod
from bayplan.cli.explain.view import explanation_view
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reading import from_informer, read_nodes
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.sockets import read_this_node
from bayplan.cli.output import Format
from bayplan.cli.screen import Screen
from bayplan.cli.status.data import status_data
from bayplan.cli.status.view import cluster_view, node_view
from bayplan.common.errors import CommandError
from bayplan.common.reports.attention import attention
from bayplan.common.reports.view import FRESH, NODE_SERVICES, STALE, ReportView
from bayplan.common.version import VERSION
from bayplan.hardware.device import short_id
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


def access_to(node):
    return Access(local=True, run_dir=node.run_dir, kubelet_dir=node.kubelet.layout.root)


def read(node):
    return read_this_node(access_to(node))


def holder(name, *held, namespace="default", **container):
    held = [{"physical_id": each["id"]} | each for each in held]
    containers = [{"name": "main", "devices": held, **container}]
    return {"pod": {"namespace": namespace, "name": name, "uid": "uid"}, "containers": containers}


def reporting(name="n1", state=None, **reports):
    """A node whose services, named with _ for -, give these whole reports."""
    views = {service.replace("_", "-"): ReportView(FRESH, r) for service, r in reports.items()}
    return NodeReports(name, views, state or NodeState())


def kinds(*nodes, namespace=None):
    return [item["kind"] for item in status_data(Overview(nodes, namespace))["attention"]]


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
    gpu = {"resource": "vendor.com/gpu", "id": "gpu1", "physical_id": "gpu1"}
    trainer = {"name": "main", "cpus": [4, 5], "memory_nodes": [1], "devices": [gpu]}
    pods = [
        {"namespace": "default", "name": "idle", "containers": [idle]},
        {"namespace": "ml", "name": "trainer", "containers": [trainer]},
    ]
    assert (done.returncode, done.stderr) == (0, "")
    answer = json.loads(done.stdout)
    (shown,) = answer["nodes"]
    assert (shown["name"], shown["pods"], shown["ready"]) == (busy.name, pods, None)
    assert shown["reports"] == dict.fromkeys(NODE_SERVICES, "fresh") | {
        "dra-driver": "not-deployed"
    }
    figures = [(r["name"], r["total"], r["held"], r["unhealthy"]) for r in shown["resources"]]
    assert figures == [("cpu", 6, 2, 0), ("example.com/tty", 1, 0, 1), ("vendor.com/gpu", 2, 1, 0)]
    broken = {"kind": "device-unhealthy", "resource": "example.com/tty", "id": "tty0"}
    assert answer["attention"] == [broken | {"node": busy.name, "message": "unplugged"}]


async def test_without_podresources_kubelet_says_who_holds_a_device(node):
    stick = {"resource": "example.com/tty", "id": "tty0", "door": DOOR_DEVICE_PLUGIN}
    await node.publish("device-plugin", DevicesReport(devices=[stick | {"healthy": True}]))
    node.kubelet.totals.devices.append(devices("example.com/tty", "tty0"))
    node.kubelet.allocate(listed_pod("zigbee", devices("example.com/tty", "tty0")))
    done = await run_bayplan("status", home=node.folder)
    assert re.sub(" +", " ", done.stdout).splitlines() == [
        "Nothing needs attention.",
        "",
        "NODE EXCLUSIVE CPUS DEVICES REPORTS",
        f"{node.name} - example.com/tty 1/1 held fresh",
        "Not deployed: dra-driver, orm, podresources",
        f"Version {VERSION}",
        "",
        "NAMESPACE POD CONTAINER NODE CPUS MEMORY NODES DEVICES",
        f"default zigbee main {node.name} shared any example.com/tty: tty0",
    ]

    await node.stop("kubelet")
    answer = status_data(Overview([await read(node)]))
    assert answer["nodes"][0]["resources"][0]["held"] is None
    assert "kubelet cannot be asked who holds devices" in answer["attention"][0]["message"]


def test_a_namespace_hides_only_the_items_of_other_namespaces_pods():
    refusal = attention("pod-refused", "needs 9 CPUs", pod=PodRef(namespace="ml", name="big"))
    node = reporting(orm=Report(attention=[refusal, attention("service-degraded", "no NRI")]))
    assert kinds(node) == ["pod-refused", "service-degraded"]
    assert kinds(node, namespace="default") == ["service-degraded"]


def test_what_a_service_says_is_not_derived_a_second_time():
    pod = PodRef(namespace="default", name="zigbee")
    lost = attention("device-lost", "it was unplugged", pod=pod, resource="a.com/x", id="x0")
    cordon = attention("device-cordoned", "noisy", resource="a.com/x", id="x1")
    sick = [{"resource": "a.com/x", "id": f"x{n}", "physical_id": f"x{n}"} for n in range(3)]
    node = reporting(
        device_plugin=Report(devices={"devices": sick}, attention=[lost, cordon]),
        podresources=Report(holdings={"devices": sick}),
    )
    answer = status_data(Overview([node]))
    assert [(item["kind"], item["id"]) for item in answer["attention"]] == [
        ("device-lost", "x0"),
        ("device-unhealthy", "x2"),
        ("device-cordoned", "x1"),
    ]
    assert answer["attention"][0]["pod"] == "default/zigbee"
    (figures,) = answer["nodes"][0]["resources"]
    assert (figures["unhealthy"], figures["cordoned"], figures["free"]) == (2, 1, 0)


def test_a_refused_inventory_is_one_item_whoever_reports_it():
    def saying(words):
        return Report(attention=[attention("inventory-refused", words)])

    assert kinds(reporting(device_plugin=saying("so"), orm=saying("thus"))) == ["inventory-refused"]


def test_a_device_is_named_once_in_a_row(shown):
    items = [
        attention(
            "device-cordoned", "x1 of a.com/x is cordoned: noisy", resource="a.com/x", id="x1"
        ),
        attention("device-unhealthy", "x10 is too hot", resource="a.com/x", id="x1"),
    ]
    text = shown(
        cluster_view(Overview([reporting(dra_driver=Report(attention=items))]), wide=False)
    )
    assert "device-cordoned n1 x1 of a.com/x is cordoned: noisy\n" in text
    assert "device-unhealthy n1 a.com/x x1: x10 is too hot\n" in text


def test_a_long_name_is_shown_once_and_without_its_hash(shown):
    name = "usb-ITead_Sonoff_Zigbee_Plus_0c4f1d8e5a29ec11a5c76f7840c9ce8d-if00-port0"
    stick = {"resource": "a.com/x", "id": short_id(name), "physical_id": short_id(name)}
    known = stick | {"healthy": True, "attributes": {"fullId": name}}
    node = node_reports(holdings=HoldingsReport(devices=[known], pods=[holder("a", stick)]))
    text = shown(cluster_view(Overview([node]), wide=False))
    assert f"a.com/x: {name}\n" in text
    lost = attention("device-lost", f"{name} of a.com/x: gone", resource="a.com/x", id=stick["id"])
    text = shown(
        cluster_view(Overview([reporting(dra_driver=Report(attention=[lost]))]), wide=False)
    )
    assert f"device-lost n1 {name} of a.com/x: gone\n" in text


def test_a_resource_that_matches_nothing_is_shown_with_0_and_the_reason(shown):
    node = node_reports(
        devices=DevicesReport(unmatched={"a.com/x": "no /dev/x"}),
        claims=ClaimsReport(unmatched={"a.com/y": "no /dev/y"}),
    )
    figures = status_data(Overview([node]))["nodes"][0]["resources"]
    assert [(each["total"], each["reason"]) for each in figures] == [
        (0, "no /dev/x"),
        (0, "no /dev/y"),
    ]
    assert "a.com/y matches nothing: no /dev/y" in shown(cluster_view(Overview([node]), wide=False))


def test_a_node_that_is_not_ready_is_one_item_and_not_four(shown):
    views = dict.fromkeys(NODE_SERVICES, ReportView(STALE))
    down, up = (NodeReports("n", views, NodeState(name="n", ready=r)) for r in (False, True))
    assert (kinds(down), kinds(up)) == (["node-not-ready"], ["report-stale"] * 4)
    assert "n - - NotReady" in shown(cluster_view(Overview([down]), wide=False))


def test_refused_claimed_and_foreign_cpus_are_not_shown_as_shared(shown):
    claimed = placement("aligned", [4, 5], claims=[{"claim": "four", "cpus": [4, 5]}])
    refusal = PodPlacement(pod={"namespace": "default", "name": "big", "uid": "uid"}, reason="no")
    nic = {"resource": "dra.net", "id": "eth1", "door": DOOR_DRA, "container_unknown": True}
    holdings = HoldingsReport(
        pods=[
            holder("aligned", cpus=[4, 5]),
            holder("big"),
            holder("foreign", nic, cpu_driver="dra.cpu"),
        ],
        devices=[{"resource": "dra.net", "id": "eth1", "door": DOOR_DRA, "healthy": True}],
        partly_known_resources=["dra.net"],
    )
    node = node_reports(placements=placements(claimed, refusal), holdings=holdings)
    text = shown(cluster_view(Overview([node]), wide=True))
    assert "aligned main n1 4-5 (claim four)" in text
    assert "big main n1 refused -" in text
    assert "foreign main n1 set by dra.cpu any dra.net: eth1 (perhaps another container's)" in text
    assert "dra.net 1 held, of an unknown total" in text
    assert status_data(Overview([node]))["nodes"][0]["resources"][1]["total"] is None


def test_a_hundred_replicas_take_one_line_under_the_id_that_events_use(shown):
    names = ["fuse-a0560e55", *(f"fuse-a0560e55-r{n}" for n in range(1, 100))]
    common = {"resource": "a.com/fuse", "door": DOOR_DRA, "physical_id": "fuse0"}
    holdings = HoldingsReport(
        devices=[common | {"id": name, "healthy": True} for name in names],
        pods=[
            holder("many", *(common | {"id": name} for name in names[:30])),
            *(holder(f"one-{n}", common | {"id": names[30 + n]}) for n in range(5)),
        ],
    )
    text = shown(node_view(Overview([node_reports(holdings=holdings)]), wide=False))
    assert "a.com/fuse fuse0(35/100 held) " in text
    assert "many main n1 shared any a.com/fuse: fuse0 x30\n" in text
    assert "a0560e55" not in text


def test_forty_troubled_nodes_fit_on_two_screens(shown):
    def node(number):
        gpus = [{"resource": "a.com/gpu", "id": f"gpu{n}", "healthy": True} for n in range(8)]
        pods = [
            holder(f"p{number}-{n}", {"resource": "a.com/gpu", "id": f"gpu{n}"}) for n in range(6)
        ]
        big = PodRef(namespace="ml", name=f"big-{number}")
        items = [
            attention("pod-refused", "no room", pod=big),
            attention("inventory-refused", "the inventory was refused: line 3"),
        ]
        return reporting(
            f"n{number:02}",
            podresources=Report(holdings=HoldingsReport(devices=gpus, pods=pods)),
            orm=Report(attention=items),
        )

    nodes = [node(number) for number in range(40)]
    text = shown(cluster_view(Overview(nodes), wide=False))
    assert "inventory-refused n00, n01 and 38 more the inventory was refused: line 3" in text
    assert "pod-refused and 35 more, which -o wide lists" in text
    assert "a.com/gpu 320 240 80 0 0" in text
    assert "240 containers hold" in text
    assert len(text.splitlines()) < 60
    wide = shown(cluster_view(Overview(nodes), wide=True))
    assert "ml/big-39" in wide
    assert "p39-5" in wide


async def test_the_cluster_at_a_glance(busy, shown):
    nodes = [await read(busy)]
    text = shown(cluster_view(Overview(nodes), wide=False))
    assert text.startswith("NEEDS ATTENTION")
    assert "2/6 held example.com/tty 0/1 held (1 unhealthy), vendor.com/gpu 1/2 held fresh" in text
    assert "Not deployed: dra-driver" in text
    assert f"ml trainer main {busy.name} 4-5 1 vendor.com/gpu: gpu1\n" in text
    assert "idle" not in text
    wide = shown(cluster_view(Overview(nodes), wide=True))
    assert "gpu1 (NUMA 1) uid" in wide
    assert f"default idle main {busy.name} shared any" in wide
    assert "No pod in namespace other" in shown(cluster_view(Overview(nodes, "other"), wide=False))
    assert [pod["name"] for pod in status_data(Overview(nodes, "ml"))["nodes"][0]["pods"]] == [
        "trainer"
    ]


async def test_the_picture_marks_each_cpu_and_device_with_its_holder(busy, shown):
    text = shown(node_view(Overview([await read(busy)]), wide=False))
    first, second = text.split("NUMA node 1")
    assert "[0r,1r] [2,3]" in first
    assert "vendor.com/gpu gpu0 " in first
    for part in ("[4A,5A] [6,7]", "gpu1:A", "A ml/trainer", "tty0(unhealthy)"):
        assert part in second
    assert "example.com/tty tty0: unplugged" in first


async def test_stale_and_missing_reports_are_marked(busy, shown):
    await busy.stop("orm")

    async def marked():
        node = await read(busy)
        return node.holdings.sources["orm"] == STALE and node

    text = shown(node_view(Overview([await eventually(marked)]), wide=False))
    assert "STALE: orm" in text
    assert "orm is stale: what is shown is its last report" in text

    alone = node_reports(placements=placements(placement("trainer", [4])))
    text = shown(node_view(Overview([alone]), wide=False))
    assert "some devices' holders are unknown" in text
    assert "[4A,5]" in text

    blind = from_informer([NodeState(name="n", ready=True, reports=[{"service": "orm"}])])
    assert "UNKNOWN: orm" in shown(cluster_view(Overview(blind), wide=False))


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
    with pytest.raises(
        CommandError, match=f"this is node {busy.name}; it takes a cluster to see x"
    ):
        await anext(read_nodes(access_to(busy), "x"))


async def test_without_an_informer_a_node_shows_itself_unless_a_cluster_is_named(busy, api_server):
    command = ["status", "-o", "json", f"--run-dir={busy.run_dir}"]
    found, named = await asyncio.gather(
        run_bayplan(*command, home=busy.folder, KUBECONFIG=str(api_server.kubeconfig)),
        run_bayplan(*command, f"--kubeconfig={api_server.kubeconfig}", home=busy.folder),
    )
    assert json.loads(found.stdout)["nodes"][0]["name"] == busy.name
    assert "showing this node alone" in found.stderr
    assert (named.returncode, named.stdout) == (1, "")
    assert named.stderr.startswith("bayplan: namespace bayplan-system has no pod of bayplan;")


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
        aclosing(Informer(channel, partial(asyncio.sleep, 0, "token")).watch()) as states,
    ):
        while count not in shown:
            shown.append(len(await anext(states)))
            await all_sent.wait()
    await server.stop(None)
    assert len(shown) < count / 2


async def test_a_watch_loses_no_change_that_comes_while_it_is_busy(monkeypatch):
    may_change, changed = asyncio.Event(), asyncio.Event()

    async def read_nodes(access, name, *, watch):
        yield ["before"]
        await may_change.wait()
        changed.set()
        yield ["after"]
        await asyncio.Future()

    monkeypatch.setattr(following, "read_nodes", read_nodes)
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    async with aclosing(following.read_status(Access(local=True), "", watch=True)) as looks:
        assert [(await anext(looks))[0] for _ in range(2)] == [["before"], ["before"]]
        may_change.set()
        await changed.wait()
        assert (await anext(looks))[0] == ["after"]


def offered(resource, **fields):
    """A free device of bayplan's on NUMA node 0."""
    known = {"id": "a", "healthy": True, "numa_node": 0, "hardware": [f"{resource}=a"]}
    return Device(resource=resource, **known | fields)


def with_every_cpu_held(numa_nodes, *offers):
    orm = placements(placement("solver", range(2, 8)))
    del orm.machine.numa_nodes[numa_nodes:]
    for cpu in orm.machine.cpus:
        cpu.numa_node %= numa_nodes
    for each in offers:
        each.door = DOOR_DRA
    return Overview([node_reports(placements=orm, claims=ClaimsReport(devices=offers))])


def stranded(overview):
    [node] = status_data(overview)["nodes"]
    return [each["name"] for each in node["resources"] if each["stranded"]]


def test_a_device_that_is_on_a_numa_node_only_for_want_of_another_is_not_stranded(shown):
    overview = with_every_cpu_held(
        1,
        offered("a.com/count"),
        offered("a.com/counts", parts=[{"resource": "a.com/count", "physical_id": "a"}]),
        offered("a.com/fuse", hardware=["/dev/fuse"]),
        offered("a.com/gpu", attributes={"type": "gpu"}),
        offered("a.com/nic", attributes={"pcieRoot": "pci0000:00"}),
        offered("a.com/pair", parts=[{"resource": "a.com/nic", "physical_id": "a"}]),
        offered("vendor.com/fpga", hardware=[]),
    )
    assert stranded(overview) == ["a.com/gpu", "a.com/nic", "a.com/pair", "vendor.com/fpga"]
    assert shown(node_view(overview, wide=False)).count("(stranded)") == 4


def test_among_several_numa_nodes_any_device_that_has_one_can_be_stranded():
    offers = offered("a.com/count", numa_node=None), offered("a.com/npu")
    assert stranded(with_every_cpu_held(2, *offers)) == ["a.com/npu"]


def test_a_pod_that_waits_for_its_interface_is_told_from_the_one_that_has_it(shown):
    nic = {"resource": "a.com/nic", "id": "eth1", "door": DOOR_DRA}
    pods = [holder(name, nic | {"claim": "common"}) for name in ("first", "second")]
    refusals = [
        attention("interface-not-moved", "no", pod=PodRef(namespace="default", name=name, uid=uid))
        for name, uid in (("second", "uid"), ("first", "an earlier pod's"))
    ]
    holdings = HoldingsReport(pods=pods, devices=[nic | {"healthy": True}])
    node = reporting(podresources=Report(holdings=holdings), dra_driver=Report(attention=refusals))

    [data] = status_data(overview := Overview([node]))["nodes"]
    held = [pod["containers"][0]["devices"] for pod in data["pods"]]
    assert [device.get("waiting") for [device] in held] == [None, True]
    assert [data["resources"][0][key] for key in ("held", "free")] == [1, 0]
    text = shown(node_view(overview, wide=False))
    assert "default first main n1 shared any a.com/nic: eth1\n" in text
    assert "default second main n1 shared any a.com/nic: eth1 (waiting)\n" in text
    assert "A default/first B default/second (waiting)\n" in text
    for name, end in (("first", ""), ("second", ", once the pod can start")):
        story = explain_pod(pod_in_reports([node], None, name), [node])
        assert f"Got a.com/nic eth1, through claim common{end}\n" in shown(explanation_view(story))
    # It would take the interface as soon as the first had gone, so `drain` must evict it too.
    assert [pod.name for pod in physical_devices(node)[0].holders] == ["first", "second"]
