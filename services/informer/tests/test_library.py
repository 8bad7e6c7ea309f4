import asyncio
import shutil

import httpx2 as httpx
import pytest
from prometheus_client import REGISTRY

from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.reports.view import FRESH, STALE, ReportView
from bayplan.informer import (
    DEFAULT_PLUGINS,
    Config,
    RegisterType,
    StatesInformer,
    open_cluster,
)
from bayplan.informer.report_store import report_channel, report_key, store_report
from bayplan.sandbox.pki import Authority
from testkit.informer import NAMESPACE, add_node, add_pod, report
from testkit.kubelet_api import SimulatedKubelet, server_tls
from testkit.waiting import eventually, stays_async

STATIC_UID = "0123456789abcdef0123456789abcdef"


def folders(informer):
    return {meta.pod.metadata.name: meta.cgroup_dir for meta in informer.get_all_pods()}


def static_pod(name, uid=STATIC_UID):
    annotations = {"kubernetes.io/config.source": "file"}
    metadata = {"name": name, "namespace": "default", "uid": uid, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": [{"name": "main"}]}}


async def polled(kubelet, times=3):
    target = kubelet.requests["/pods"] + times
    await eventually(lambda: kubelet.requests["/pods"] >= target)


async def test_a_node_without_pods_syncs_and_getters_give_copies(library, node):
    async with library(node) as informer:
        assert informer.has_synced
        assert (informer.get_all_pods(), informer.get_node_slo()) == ([], None)
        assert (informer.get_node_topo(), informer.get_volume_name("a", "b")) == (None, "")
        informer.get_node().metadata.labels.clear()
        assert informer.get_node().metadata.labels == {"zone": "a"}


@pytest.mark.parametrize(
    ("driver", "pattern"),
    [
        ("cgroupfs", "kubepods/burstable/pod{}"),
        ("systemd", "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice"),
    ],
)
async def test_cgroup_folders_follow_kubelets_driver(library, kube, node, kubelet, driver, pattern):
    kubelet.config["cgroupDriver"] = driver
    pod = await add_pod(kube, node, "web", container={"resources": {"requests": {"cpu": "1"}}})
    uid = pod["metadata"]["uid"].replace("-", "_" if driver == "systemd" else "-")
    async with library(node) as informer:
        await eventually(lambda: folders(informer) == {"web": pattern.format(uid)})


async def test_a_static_pod_counts_once_under_kubelets_uid(library, kube, node, kubelet):
    kubelet.pods = [static_pod("etcd"), static_pod("odd", uid="../x")]
    expected = {"etcd": f"kubepods/besteffort/pod{STATIC_UID}"}
    async with library(node) as informer:
        await eventually(lambda: folders(informer) == expected)
        await add_pod(kube, node, "etcd", annotations={"kubernetes.io/config.mirror": STATIC_UID})
        await eventually(lambda: informer.get_all_pods()[0].pod.status.phase == "Pending")
        assert folders(informer) == expected


async def test_an_annotation_cannot_choose_a_cgroup_folder(library, kube, node):
    pod = await add_pod(kube, node, "web", annotations={"kubernetes.io/config.mirror": "/../.."})
    async with library(node, cgroup_driver="cgroupfs") as informer:
        assert folders(informer) == {"web": f"kubepods/besteffort/pod{pod['metadata']['uid']}"}


async def test_a_false_mirror_does_not_get_another_pods_folder(library, kube, node):
    uid = (await add_pod(kube, node, "web"))["metadata"]["uid"]
    await add_pod(kube, node, "false", annotations={"kubernetes.io/config.mirror": uid})
    async with library(node, cgroup_driver="cgroupfs") as informer:
        assert folders(informer) == {"web": f"kubepods/besteffort/pod{uid}"}


async def test_a_lasting_disagreement_with_kubelet_causes_one_relist(library, kube, node, kubelet):
    def relists():
        return REGISTRY.get_sample_value("bayplan_informer_pod_relists_total")

    kubelet.pods = [await add_pod(kube, node, "web")]
    before = relists()
    async with library(node) as informer:
        await polled(kubelet)
        assert relists() == before
        kubelet.pods.append({"metadata": {"name": "unheard-of", "uid": "1"}})
        await eventually(lambda: relists() > before)
        await polled(kubelet, 4)
        assert relists() == before + 1
        await kube.delete(PODS, "web", namespace="default")
        await eventually(lambda: not informer.get_all_pods())


async def test_a_kubelet_that_hangs_delays_no_node(informers, kube, node, kubelet):
    kubelet.hangs = True
    async with SimulatedKubelet().serving(server_tls(informers.pki, "simulated-kubelet")) as well:
        await add_node(kube, "well", kubelet=well)
        async with informers.in_process("--kubelet-sync-timeout=1h") as informer:
            await informer.until("well", lambda state: state.kubelet_config_json)
            await eventually(lambda: kubelet.requests)
            await add_pod(kube, node, "web")
            await informer.until(node, lambda state: state.pods)


async def test_kubelets_errors_are_named_and_keep_what_is_known(library, kube, node, kubelet):
    kubelet.pods = [static_pod("etcd")]
    async with library(node) as informer:
        state = informer.context.state
        await eventually(lambda: state.kubelet_config and state.pods)
        kubelet.status, kubelet.config = 403, {"cgroupDriver": "systemd"}
        await eventually(lambda: " 403 " in state.kubelet_error)
        await stays_async(lambda: folders(informer).keys() == {"etcd"}, during=0.3)
        kubelet.status = 200
        await eventually(lambda: not state.kubelet_error and ".slice" in folders(informer)["etcd"])
    async with library(node, kubelet_preferred_address_type="ExternalIP") as informer:
        await eventually(lambda: "no ExternalIP address" in informer.context.state.kubelet_error)


async def test_a_node_with_an_unusable_address_syncs_and_says_so(library, kube):
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.001"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 1}},
    }
    await kube.create(NODES, {"metadata": {"name": "odd"}, "status": status})
    async with library("odd") as informer:
        await eventually(lambda: informer.has_synced)
        assert "'127.0.0.001' is not a usable address" in informer.context.state.kubelet_error


async def test_a_certificate_without_an_address_is_checked_by_name_and_may_rotate(
    library, kube, tmp_path, monkeypatch
):
    monkeypatch.setattr("bayplan.informer.plugins.kubelet.RETRY_SECONDS", 0.05)
    first, second = Authority(tmp_path / "first"), Authority(tmp_path / "second")
    for authority in (first, second):
        authority.issue("kubelet", hosts=["edge"])
    ca_file = shutil.copy(first.folder / "ca.crt", tmp_path / "ca.crt")
    trusting = {"kubelet_ca_file": ca_file, "kubelet_server_name": "{node}"}
    async with SimulatedKubelet().serving(server_tls(first.folder, "kubelet")) as kubelet:
        await add_node(kube, "edge", kubelet=kubelet)
        for config in ({}, {"kubelet_ca_file": ca_file}):
            async with library("edge", **config) as informer:
                error = await eventually(lambda: informer.context.state.kubelet_error)
            assert "--kubelet-server-name" in error
            assert not kubelet.requests, "nothing may be sent to a kubelet that is not trusted"
        for config in (trusting, {"kubelet_skip_tls_verify": True}):
            async with library("edge", **config) as informer:
                await eventually(lambda: informer.context.state.kubelet_config)
        assert kubelet.authorization.startswith("Bearer ")
    async with (
        kubelet.serving(server_tls(second.folder, "kubelet")),
        library("edge", **trusting) as informer,
    ):
        await eventually(lambda: "CERTIFICATE" in informer.context.state.kubelet_error)
        (second.folder / "ca.crt").replace(ca_file)
        await eventually(lambda: informer.context.state.kubelet_config)


async def test_called_directly_kubelets_get_the_other_accounts_token(informers, node, kubelet):
    async with informers.in_process() as informer:
        await informer.until(node, lambda state: state.kubelet_config_json)
    credentials = load_credentials(informers.kubeconfig)
    headers = {"Authorization": kubelet.authorization}
    async with httpx.AsyncClient(verify=credentials.tls, headers=headers, trust_env=False) as http:

        async def may(verb, group, resource, subresource=""):
            wanted = {"verb": verb, "group": group, "resource": resource}
            wanted |= {"subresource": subresource, "namespace": NAMESPACE * (resource == "leases")}
            url = f"{credentials.server}/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            review = await http.post(url, json={"spec": {"resourceAttributes": wanted}})
            return review.json()["status"]["allowed"]

        assert await may("create", "authorization.k8s.io", "selfsubjectaccessreviews")
        assert not await may("update", "topology.node.k8s.io", "noderesourcetopologies")
        assert not await may("delete", "coordination.k8s.io", "leases")
        assert not await may("list", "", "pods")


async def test_without_the_other_accounts_token_kubelet_is_sent_nothing(library, node, kubelet):
    async with library(node, kubelet_service_account=f"{NAMESPACE}/absent") as informer:
        error = await eventually(lambda: informer.context.state.kubelet_error)
    assert "no token for --kubelet-service-account" in error
    assert not kubelet.requests


async def test_the_read_only_port_gets_no_credentials(library, node):
    async with SimulatedKubelet().serving() as plain:
        async with library(node, kubelet_insecure_tls=True, kubelet_read_only_port=plain.port):
            await polled(plain)
        assert (plain.authorization, set(plain.requests)) == (None, {"/pods"})


async def test_kubelets_configuration_can_be_left_unread(library, kube, node, kubelet):
    await add_pod(kube, node, "web")
    async with library(node, disable_query_kubelet_config=True) as informer:
        await polled(kubelet)
        assert (folders(informer), set(kubelet.requests)) == ({"web": ""}, {"/pods"})


async def test_callbacks_run_in_order_and_a_burst_is_coalesced(library, kube, node):
    calls, released = [], asyncio.Event()

    async def slow(kind, payload, target):
        calls.append(("slow", payload.metadata.labels["zone"], len(target.pods)))
        await released.wait()

    def broken(kind, payload, target):
        raise RuntimeError("this must not stop the others")

    def last(kind, payload, target):
        calls.append(("last", payload.metadata.labels["zone"], len(target.pods)))

    await add_pod(kube, node, "web")
    async with library(node) as informer:
        for function in (slow, broken, last):
            informer.register_callback(RegisterType.NODE_METADATA, function.__name__, "", function)
        await eventually(lambda: calls)
        for zone in "bcd":
            await kube.patch(NODES, node, {"metadata": {"labels": {"zone": zone}}})
        await eventually(lambda: informer.get_node().metadata.labels["zone"] == "d")
        released.set()
        await eventually(lambda: len(calls) == 3)
        await kube.patch(NODES, node, {"status": {"capacity": {"cpu": "9"}}}, subresource="status")
        await eventually(lambda: informer.get_node().status.capacity)
        await kube.patch(NODES, node, {"metadata": {"labels": {"zone": "e"}}})
        await eventually(lambda: ("last", "e", 1) in calls)
        with pytest.raises(ValueError, match="already has a callback named 'slow'"):
            informer.register_callback(RegisterType.NODE_METADATA, "slow", "", slow)
        with pytest.raises(ValueError, match="not a valid RegisterType"):
            informer.register_callback("weather", "x", "", slow)
    assert [f"{name} {zone}" for name, zone, _ in calls] == [
        *("slow a", "last d", "slow d", "slow e", "last e")
    ]


async def test_callbacks_wait_for_every_plugin_and_follow_each_poll(informers, kube, node, kubelet):
    go, calls = asyncio.Event(), []

    async def late_plugin(context):
        await go.wait()

    config = Config(kubelet_sync_interval=0.05)
    async with open_cluster(config, kubeconfig=informers.kubeconfig) as cluster:
        informer = StatesInformer(cluster, node, plugins={**DEFAULT_PLUGINS, "late": late_plugin})
        informer.register_callback(RegisterType.ALL_PODS, "a", "", lambda *call: calls.append(call))
        async with informer:
            await polled(kubelet)
            assert (informer.has_synced, calls) == (False, [])
            go.set()
            await eventually(lambda: len(calls) > 2)
    assert {(kind, payload) for kind, payload, _ in calls} == {(RegisterType.ALL_PODS, None)}


async def test_a_report_goes_stale_and_outlives_a_flush(library, node, redis_url, redis):
    sent = report(node, devices=DevicesReport(unmatched={"x": "x"}))
    async with library(node, redis_url=redis_url) as informer:

        async def becomes(view):
            await redis.publish(report_channel(node), "")
            await eventually(lambda: informer.get_reports()["device-plugin"] == view, within=8)

        await becomes(ReportView())
        await store_report(redis, sent)
        await becomes(ReportView(FRESH, sent))
        await redis.expire(report_key(node, "device-plugin"), 500)
        await becomes(ReportView(STALE, sent))
        await store_report(redis, sent)
        await becomes(ReportView(FRESH, sent))
        await redis.flushall()
        await becomes(ReportView(STALE, sent))


async def test_reports_that_cannot_be_right_are_left_out(library, node, redis_url, redis):
    misnamed = report(node, devices=DevicesReport())
    misnamed.service = "orm"
    await store_report(redis, misnamed)
    huge = HoldingsReport(machine={"cpus": [{"id": id_} for id_ in range(5000)]})
    await store_report(redis, report(node, holdings=huge))
    await redis.set(report_key(node, "device-plugin"), "not a hash")
    await redis.hset(report_key(node, "dra-driver"), mapping={"revision": "1.1", "report": b"\xff"})
    async with library(node, redis_url=redis_url) as informer:
        assert list(informer.get_reports().values()) == [ReportView(STALE)] * 4
