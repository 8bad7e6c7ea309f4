"""The checks that need no node. The sandbox's tests break a real one."""

import asyncio
import json
from typing import get_args

import msgspec
import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.cli.cluster.doors import limit_at_the_wrong_door
from bayplan.cli.doctor import backends, cluster, host, reports, visit
from bayplan.cli.doctor.findings import Finding, collate
from bayplan.cli.nodes.direct import with_silent_services
from bayplan.cli.nodes.installation import Installation, ServicePod
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.errors import CommandError
from bayplan.common.inspection.host import HostPaths, examine_host
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import PODS
from bayplan.common.reports.attention import Kind, attention
from bayplan.common.reports.view import FRESH, NODE_SERVICES, STALE, ReportView
from bayplan.common.rpc.server import serve_tcp, serve_unix
from bayplan.dra.snapshot import Snapshot
from bayplan.wire import cri_v1_pb2 as cri
from testkit.api_server import running_api_server
from testkit.holdings import node_reports, placement, placements, run_bayplan
from testkit.informer import install_crds
from testkit.processes import redis_server
from testkit.sandbox import pod
from testkit.waiting import eventually


def verdicts(findings):
    return [(finding.level, finding.message) for finding in findings]


def troubles(node):
    return verdicts(f for f in reports.check_attention(node, "bayplan-system") if f.level != "ok")


async def test_a_bare_machine_gets_a_fix_for_each_fault_and_exit_1(short_tmp):
    (short_tmp / "var/lib/k0s/kubelet").mkdir(parents=True)
    folders = [f"--{flag}={short_tmp}" for flag in ("run-dir", "kubelet-dir", "sysroot")]
    done = await run_bayplan("doctor", "--local", "-o", "json", *folders, home=short_tmp)
    found = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
    assert done.returncode == 1
    assert found["kubelet-folders"]["level"] == "fault"
    assert f"--kubelet-dir {short_tmp}/var/lib/k0s/kubelet" in found["kubelet-folders"]["fix"]
    assert (found["nri"]["level"], found["rbac"]["level"]) == ("warning", "skipped")


@pytest.mark.parametrize(
    ("config", "level"),
    [
        ({"containerd": {}, "enableCDI": True, "cdiSpecDirs": ["/etc/cdi", "/var/run/cdi/"]}, "ok"),
        ({"containerd": {}, "enableCDI": True, "cdiSpecDirs": ["/etc/cdi"]}, "fault"),
        ({"containerd": {}}, "fault"),
        ({"sandboxImage": "pause"}, "skipped"),
    ],
)
async def test_cdi_is_judged_by_what_the_runtime_says(short_tmp, config, level):
    class Runtime:
        async def Status(self, request, context):
            return cri.StatusResponse(
                info={"config": json.dumps(config)} if request.verbose else {}
            )

    socket = short_tmp / "runtime.sock"
    machine = HostPaths(kubelet_dir=short_tmp, sysroot=short_tmp, runtime_socket=socket)
    async with serve_unix(socket, {cri.DESCRIPTOR.services_by_name["RuntimeService"]: Runtime()}):
        facts = await examine_host(machine)
    assert host.check_cdi(facts.runtime, node_reports(claims=ClaimsReport())).level == level


async def test_nri_may_be_off_where_no_orm_runs(short_tmp):
    facts = await examine_host(HostPaths(kubelet_dir=short_tmp, sysroot=short_tmp))
    assert host.check_nri_socket(facts, node_reports(devices=DevicesReport())).level == "skipped"
    assert host.check_nri_socket(facts, node_reports(placements=placements())).level == "fault"


def test_nris_settings_are_not_blamed_when_its_socket_answers():
    node = node_reports(placements=placements(enforcement="cgroups"))
    off, on = (next(reports.check_enforcement(node, nri_listens=each)) for each in (False, True))
    assert (off.level, on.level) == ("fault", "fault")
    assert ("disable = false" in off.fix, "disable = false" in on.fix) == (True, False)


REQUIRED = 'enable = true\nrequired_plugins = ["bayplan-orm"]\n'
TOLERATED = f'{REQUIRED}tolerate_missing_plugins_annotation = "{host.TOLERATION}"\n'


@pytest.mark.parametrize(
    ("table", "version", "orm_pod", "level", "words"),
    [
        (TOLERATED, "2.2.0", {host.TOLERATION: "true"}, "ok", "starts no container"),
        (TOLERATED, "2.2.0", {}, "fault", "the ORM's own pod"),
        (REQUIRED, "2.2.0", None, "fault", "the ORM's own pod"),
        (TOLERATED, "1.7.24", None, "warning", "ignores required_plugins"),
        (TOLERATED.replace("true", "false"), "2.2.0", None, "warning", "the validator is off"),
        ("", "2.2.0", None, "skipped", "optional"),
        ("not toml", "2.2.0", None, "skipped", "was not read"),
    ],
)
async def test_required_plugins_are_read_from_containerds_imports(
    short_tmp, table, version, orm_pod, level, words
):
    for path, text in {
        "run/containerd/containerd.sock": "",
        "etc/containerd/config.toml": 'version = 3\nimports = ["/etc/containerd/conf.d/*.toml"]',
        "etc/containerd/conf.d/orm.toml": (
            f'[plugins."io.containerd.nri.v1.nri".default_validator]\n{table}'
        ),
    }.items():
        (short_tmp / path).parent.mkdir(parents=True, exist_ok=True)
        (short_tmp / path).write_text(text)
    facts = await examine_host(HostPaths(kubelet_dir=short_tmp, sysroot=short_tmp))
    arguments = f"containerd://{version}", orm_pod
    found = host.check_required_plugins(facts, node_reports(placements=placements()), *arguments)
    assert (found.level, words in found.message) == (level, True)
    if level == "ok":
        without = host.check_required_plugins(facts, node_reports(), *arguments)
        assert (without.level, "cannot start" in without.message) == ("fault", True)


@pytest.mark.parametrize("succeeds", [True, False])
async def test_a_visit_runs_the_installed_image_once_and_leaves_no_pod(
    api_server, kube, short_tmp, succeeds
):
    """The test stands in for kubelet."""
    api_server.grant_rights([])
    manifest = pod(f"visited-{succeeds}".lower(), nodeName=f"visited-{succeeds}".lower())
    manifest["metadata"]["namespace"] = "bayplan-system"
    folder = {"path": "/var/lib/k0s/kubelet/pod-resources"}
    manifest["spec"]["volumes"] = [{"name": "pod-resources", "hostPath": folder}]
    manifest["spec"]["containers"][0]["image"] = "example.com/installed"
    beside = msgspec.convert(await kube.create(PODS, manifest), ServicePod)
    facts = await examine_host(HostPaths(kubelet_dir=short_tmp, sysroot=short_tmp))

    async def visitors():
        fields, labels = f"spec.nodeName={beside.node}", "app.kubernetes.io/name=bayplan-doctor"
        listed = await kube.list_all(PODS, AnyObject, fields=fields, labels=labels)
        return [each for each in listed.items if not each.metadata.deletion_timestamp]

    visiting = asyncio.create_task(visit.visit(kube, beside, HostPaths()))
    (visitor,) = await eventually(visitors)
    (container,) = visitor.spec["containers"]
    assert container["image"] == "example.com/installed"
    assert "--kubelet-dir=/bayplan-host/var/lib/k0s/kubelet" in container["args"]
    message = msgspec.json.encode(facts).decode() if succeeds else "unrecognized arguments"
    ended = {"terminated": {"exitCode": 2 * (not succeeds), "message": message}}
    status = {"name": "main", "state": ended, "image": "", "imageID": "", "ready": False}
    change = {"status": {"containerStatuses": [status | {"restartCount": 0}]}}
    where = {"namespace": "bayplan-system", "subresource": "status"}
    await kube.patch(PODS, visitor.metadata.name, change, **where)
    if succeeds:
        assert await visiting == facts
    else:
        with pytest.raises(CommandError, match="exited 2: unrecognized arguments"):
            await visiting
    assert await visitors() == []


@pytest.mark.parametrize(
    ("reserved", "allocatable", "level", "fix"),
    [
        ("0-1", "6", "ok", ""),
        ("0,7", "6", "fault", 'placement.reservedCpus: "0-1,7"'),
        ("", "7900m", "warning", 'reservedSystemCPUs: "0-1"'),
    ],
)
def test_reserved_cpus_must_agree(reserved, allocatable, level, fix):
    node = node_reports(placements=placements(), state=NodeState(allocatable={"cpu": allocatable}))
    finding = reports.check_reserved_cpus(node, {"reservedSystemCPUs": reserved})
    assert finding.level == level
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("orm", "level"),
    [
        (placements(mode="annotated"), "skipped"),
        (placements(placement("a", [2]), mode="annotated"), "warning"),
        (placements(placement("a", [2]), mode="claims"), "ok"),
    ],
)
def test_too_many_cpus_at_the_scheduler_matter_only_where_a_pod_could_be_refused(orm, level):
    node = node_reports(placements=orm, state=NodeState(allocatable={"cpu": "8"}))
    assert reports.check_reserved_cpus(node, {}).level == level


def test_kubelets_managers_conflict_only_with_an_orm():
    static = {"cpuManagerPolicy": "static", "memoryManagerPolicy": "Static"}
    with_orm = reports.check_policies(node_reports(placements=placements()), static)
    assert [finding.level for finding in with_orm] == ["fault", "fault"]
    assert [finding.level for finding in reports.check_policies(node_reports(), static)] == ["ok"]


def test_devices_on_two_numa_nodes_want_kubelets_topology_manager():
    spread = HoldingsReport(devices=[{"resource": "a.com/gpu", "numa_node": n} for n in (0, 1)])
    for policy, level in (("none", "warning"), ("best-effort", "ok")):
        config = {"topologyManagerPolicy": policy}
        assert next(reports.check_policies(node_reports(holdings=spread), config)).level == level


def saying(service, *items):
    return NodeReports("n1", {service: ReportView(FRESH, Report(attention=items))})


def test_a_refused_inventory_is_a_fault():
    node = saying("device-plugin", attention("inventory-refused", "line 3: unknown key"))
    assert troubles(node) == [("fault", "line 3: unknown key")]


def test_the_dra_drivers_own_problems_are_faults():
    node = saying("dra-driver", attention("service-degraded", "the slices are out of date"))
    assert troubles(node) == [("fault", "the slices are out of date")]


def test_a_node_that_is_not_ready_is_blamed_and_neither_its_services_nor_redis():
    views = dict.fromkeys(NODE_SERVICES, ReportView(STALE))
    node = NodeReports("n", views, NodeState(name="n", ready=False))
    assert troubles(node) == [("fault", "the node is NotReady: it is down or cut off")]
    assert list(backends.check_reports_arrive([node], [node])) == []


def test_a_service_that_answers_while_the_informer_lacks_its_report_points_to_redis():
    informed, asked = NodeReports("n1", {}), node_reports(devices=DevicesReport())
    (found,) = backends.check_reports_arrive([informed], [asked])
    assert (found.check, found.level, found.nodes) == ("redis", "fault", ("n1",))
    assert found.message.endswith("do not reach the informer: device-plugin")


@pytest.mark.parametrize("kind", [k for k in get_args(Kind) if k != "node-not-ready"])
def test_every_kind_that_a_service_reports_is_a_finding_with_a_fix(kind):
    view = ReportView(FRESH, Report(attention=[attention(kind, "so it goes")]))
    found = next(reports.check_attention(NodeReports("n1", {"device-plugin": view}), "ns"))
    assert (found.kind, found.message) == (kind, "so it goes")
    assert found.level in ("warning", "fault")
    assert found.fix


async def test_a_service_that_crashes_is_named_with_its_last_line(api_server, kube):
    """Its last report says that the last good inventory is in force, which is no longer so."""
    api_server.grant_rights([])
    manifest = pod("crashing", nodeName="crashed")
    labels = {"app.kubernetes.io/name": "bayplan-device-plugin"}
    manifest["metadata"] |= {"namespace": "bayplan-system", "labels": labels}
    await kube.create(PODS, manifest)
    status = {"name": "main", "image": "", "imageID": "", "ready": False, "restartCount": 3}
    status["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    status["lastState"] = {"terminated": {"exitCode": 2, "message": "...\nline 3: unknown key\n"}}
    where = {"namespace": "bayplan-system", "subresource": "status"}
    await kube.patch(PODS, "crashing", {"status": {"containerStatuses": [status]}}, **where)
    pods = (await Installation(kube, "bayplan-system").service_pods("crashed"))["crashed"]
    path = PODS.path("crashing", namespace="bayplan-system")
    await kube.request("DELETE", path, query={"gracePeriodSeconds": "0"})  # It has no kubelet.

    cause = "its pod crashing is not running: CrashLoopBackOff; it exited 2: line 3: unknown key"
    last = ReportView(STALE, Report(attention=[attention("inventory-refused", "line 3")]))
    for view, what in ((ReportView(), "gives no report"), (last, "has stopped reporting")):
        node = with_silent_services(NodeReports("crashed", {"device-plugin": view}), pods)
        assert troubles(node) == [("fault", f"device-plugin {what}: {cause}")]


def test_a_name_that_the_api_server_refused_is_not_blamed_on_the_inventory():
    node = node_reports(claims=ClaimsReport(devices=[{"resource": "a.com/b"}]))
    refusal = "the extendedResourceName of DeviceClass b.a.com cannot be set: denied"
    node.report("dra-driver").attention.append(attention("service-degraded", refusal))
    obstacle = limit_at_the_wrong_door("a.com/b", 1, Snapshot(minor=37), [node])
    assert refusal in obstacle.cause
    assert "extendedResource: true" not in obstacle.would_fit


def test_a_refused_pod_is_a_warning_that_leads_to_explain():
    refusal = attention("pod-refused", "no room", pod={"namespace": "ml", "name": "big"})
    found = next(reports.check_attention(saying("orm", refusal), "ns"))
    assert (found.check, found.level, found.message) == ("pods", "warning", "ml/big: no room")
    assert found.fix.endswith("bayplan explain big -n ml")


def test_what_many_nodes_share_is_said_once():
    found = [Finding("nri", "fault", "off", nodes=(name,)) for name in "ba"]
    assert collate([Finding("nri", "skipped", "no"), *found]) == [
        Finding("nri", "fault", "off", nodes=("a", "b"))
    ]


async def test_a_wrong_redis_password_is_a_fault_that_does_not_repeat_it():
    with redis_server("--requirepass", "right") as server:
        good, bad = [
            await backends.check_redis(server.url.replace("//", f"//:{password}@"), None)
            for password in ("right", "hunter2")
        ]
    assert (good.level, bad.level) == ("ok", "fault")
    assert "hunter2" not in bad.message


async def test_an_open_port_that_does_not_speak_otlp_is_a_fault():
    async with serve_tcp(("127.0.0.1", 0), {}) as port:
        assert (await backends.check_collector(f"http://127.0.0.1:{port}")).level == "fault"


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [("http://[::1", "IPv6"), ("http://", "no host"), ("https://127.0.0.1:1", "absent.crt")],
)
async def test_unusable_collector_settings_are_named(endpoint, cause, short_tmp, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(short_tmp / "absent.crt"))
    found = await backends.check_collector(endpoint)
    assert found.level == "fault"
    assert cause in found.message


async def test_a_service_that_pods_name_must_have_a_ready_pod(api_server, kube):
    def manifest(api_version, kind, labels=None, **body):
        metadata = {"name": "doctored", "namespace": "bayplan-system", "labels": labels or {}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    from_map = {"configMapKeyRef": {"name": "doctored", "key": "url"}}
    env = [
        {"name": "BAYPLAN_REDIS_URL", "valueFrom": from_map},
        {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://spans.tracing.svc:4317"},
    ]
    api_server.grant_rights([])
    api_server.apply(
        [
            manifest("v1", "ConfigMap", data={"url": "redis://node@doctored:6379"}),
            manifest(
                "v1",
                "Pod",
                {"app.kubernetes.io/part-of": "bayplan"},
                spec={"containers": [{"name": "main", "image": "none", "env": env}]},
            ),
            manifest(
                "discovery.k8s.io/v1",
                "EndpointSlice",
                {"kubernetes.io/service-name": "doctored"},
                addressType="IPv4",
                endpoints=[{"addresses": ["192.0.2.1"], "conditions": {"ready": True}}],
            ),
        ]
    )
    found = backends.check_configured_services(kube, "bayplan-system")
    assert verdicts([each async for each in found]) == [
        ("ok", "Service bayplan-system/doctored has a ready pod"),
        ("fault", "Service tracing/spans has no ready pod"),
    ]


async def test_another_writer_of_a_topology_is_a_warning(api_server, kube):
    install_crds(api_server)

    async def write(manager, free):
        resources = [{"name": "cpu", "capacity": "8", "allocatable": "8", "available": free}]
        zones = [{"name": "node-0", "type": "Node", "resources": resources}]
        async with KubeClient(kube.credentials, field_manager=manager) as client:
            await client.patch(cluster.TOPOLOGIES, "two-writers", {"zones": zones})
        findings = cluster.check_topology_writers(kube, "kube-public")
        return [each.message async for each in findings if each.nodes == ("two-writers",)]

    metadata = {"name": "two-writers"}
    empty = {"apiVersion": cluster.TOPOLOGIES.api_version, "kind": "NodeResourceTopology"}
    await kube.create(cluster.TOPOLOGIES, empty | {"metadata": metadata, "zones": []})
    assert await write("bayplan-informer", "6") == []
    assert await write("nfd-topology-updater", "8") == [
        "nfd-topology-updater and the informer overwrite each other's NodeResourceTopology"
    ]

    informer = pod("yielding")
    labels = {"app.kubernetes.io/name": "bayplan-informer"}
    informer["metadata"] |= {"namespace": "kube-public", "labels": labels}
    informer["spec"]["containers"][0]["args"] = ["--feature-gates=NodeTopologyReport=false"]
    await kube.create(PODS, informer)
    assert await write("nfd-topology-updater", "7") == []


async def test_a_cluster_without_the_dra_api():
    with running_api_server(
        kubernetes="1.34.3",  # Later ones cannot turn it off.
        feature_gates={"DynamicResourceAllocation": False},
        arguments=["--runtime-config=resource.k8s.io/v1=false"],
    ) as server:
        async with KubeClient(load_credentials(server.kubeconfig)) as kube:
            found = [each async for each in cluster.check_dra_api(kube, needed=True)]
            unneeded = await anext(cluster.check_dra_api(kube, needed=False))
    assert unneeded.level == "skipped"
    assert verdicts(found) == [("fault", "resource.k8s.io is not served")]
