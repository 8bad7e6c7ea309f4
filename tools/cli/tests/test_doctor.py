"""The checks that need no node. The sandbox's tests break a real one."""

import json

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.cli.doctor import backends, cluster, host, reports
from bayplan.cli.doctor.findings import Finding, collate
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.rpc.server import serve_tcp, serve_unix
from bayplan.wire import cri_v1_pb2 as cri
from testkit.api_server import running_api_server
from testkit.holdings import node_reports, placements, run_bayplan
from testkit.processes import redis_server


def verdicts(findings):
    return [(finding.level, finding.message) for finding in findings]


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
    machine = host.Host(kubelet_dir=short_tmp, sysroot=short_tmp, runtime_socket=socket)
    async with serve_unix(socket, {cri.DESCRIPTOR.services_by_name["RuntimeService"]: Runtime()}):
        assert (await host.check_cdi(machine, needed=True)).level == level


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


def test_a_refused_inventory_is_a_fault():
    node = node_reports(devices=DevicesReport(inventory_error="line 3: unknown key"))
    assert verdicts(reports.check_services(node)) == [
        ("fault", "the inventory was refused: line 3: unknown key")
    ]


def test_the_dra_drivers_own_problems_are_faults():
    node = node_reports(claims=ClaimsReport(problems=["the ResourceSlices are out of date"]))
    assert verdicts(reports.check_services(node)) == [
        ("fault", "the DRA driver: the ResourceSlices are out of date")
    ]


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
    assert verdicts([each async for each in backends.check_configured_services(kube)]) == [
        ("ok", "Service bayplan-system/doctored has a ready pod"),
        ("fault", "Service tracing/spans has no ready pod"),
    ]


async def test_a_cluster_without_the_dra_api():
    with running_api_server(
        feature_gates={"DynamicResourceAllocation": False},
        arguments=["--runtime-config=resource.k8s.io/v1=false"],
    ) as server:
        async with KubeClient(load_credentials(server.kubeconfig)) as kube:
            found = [each async for each in cluster.check_dra_api(kube, needed=True)]
    assert verdicts(found) == [("fault", "resource.k8s.io is not served")]
