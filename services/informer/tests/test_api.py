import json
import shutil

import grpc
import pytest

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.common.kube.resources import NODES, PODS, Resource
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED
from bayplan.informer.objects import VOLUME_CLAIMS
from bayplan.informer.report_store import store_report
from bayplan.sandbox.pki import Authority
from testkit.informer import NAMESPACE, add_node, add_pod, calling, report, token_for, unique
from testkit.waiting import eventually

Code = grpc.StatusCode
RBAC = "rbac.authorization.k8s.io"


async def code_of(call):
    try:
        await call
    except grpc.aio.AioRpcError as error:
        return error.code()
    return Code.OK


def label(kube, node, value):
    return kube.patch(NODES, node, {"metadata": {"labels": {"step": str(value)}}})


async def test_a_node_is_served_with_its_pods_and_reports(informers, kube, node, redis_url, redis):
    resources = {"limits": {"cpu": "1", "memory": "1Gi"}}
    pod = await add_pod(kube, node, "web", container={"resources": resources})
    uid = pod["metadata"]["uid"]
    holdings = HoldingsReport(pods=[{"pod": {"name": "web"}, "containers": [{"cpus": [3]}]}])
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        await store_report(redis, report(node, holdings=holdings))
        state = await informer.until(
            node, lambda s: s.reports[3].freshness == FRESH and s.pods[0].cgroup_dir, within=8
        )
    assert (state.labels["zone"], state.replica) == ("a", informer.address)
    (web,) = state.pods
    assert (web.uid, web.qos_class, web.cgroup_dir) == (uid, "Guaranteed", f"kubepods/pod{uid}")
    assert dict(web.containers[0].limits) == resources["limits"]
    assert tuple(each.service for each in state.reports) == NODE_SERVICES
    assert [each.freshness for each in state.reports] == [NOT_DEPLOYED] * 3 + [FRESH]
    assert state.reports[3].report.holdings == holdings


async def test_secrets_reach_neither_callers_nor_redis(
    informers, kube, node, kubelet, redis_url, redis
):
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "hush", "bayplan.dev/a": "b"}
    container = {"env": [{"name": "KEY", "value": "hush"}], "command": ["hush"]}
    await add_pod(kube, node, "web", container=container, annotations=annotations)
    await kube.patch(NODES, node, {"metadata": {"annotations": annotations}})
    kubelet.config["staticPodURLHeader"] = {"Authorization": ["hush"]}
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        state = await informer.until(node, lambda state: state.kubelet_config_json)

        async def stored():
            content = await redis.hget(f"bayplan:v1:state:{{{node}}}", "state") or b""
            return b"cgroupDriver" in content and content

        assert b"hush" not in await eventually(stored) + state.SerializeToString()
    assert dict(state.annotations) == dict(state.pods[0].annotations) == {"bayplan.dev/a": "b"}
    assert json.loads(state.kubelet_config_json) == {"cgroupDriver": "cgroupfs"}


async def test_a_watch_gives_a_snapshot_and_then_changes(informers, kube, node):
    async with (
        informers.in_process() as informer,
        informer.following() as everything,
        informer.following("later") as one,
    ):
        first, second = everything.events[:2]
        assert (first.node.name, second.type) == (node, api.EVENT_TYPE_SYNCED)
        await add_pod(kube, node, "web")
        await eventually(lambda: everything.pods(node) == {"web"})
        await kube.delete(PODS, "web", namespace="default")
        await eventually(lambda: not everything.pods(node))
        await add_node(kube, "later")
        await eventually(lambda: "later" in one.nodes and one.nodes["later"].has_synced)
        await kube.delete(NODES, "later")
        await eventually(lambda: everything.nodes.keys() == {node} and not one.nodes)
    assert {event.node.name for event in one.events} == {"", "later"}


async def test_triggers_hold_back_other_changes(informers, kube, node):
    async with informers.in_process("--cgroup-driver=systemd") as informer:
        async with informer.following(node, triggers=[api.TRIGGER_ALL_PODS]) as pods_only:
            await label(kube, node, 1)
            await informer.until(node, lambda state: "step" in state.labels)
            await add_pod(kube, node, "web")
            await eventually(lambda: pods_only.pods(node))
        assert [len(event.node.pods) for event in pods_only.events] == [0, 0, 1]
        assert await code_of(informer.watch(triggers=[99]).read()) == Code.INVALID_ARGUMENT


async def test_a_reader_that_stalls_gets_the_latest_state_and_delays_nobody(informers, kube, node):
    await kube.patch(NODES, node, {"metadata": {"annotations": {"bayplan.dev/x": "x" * 200_000}}})
    async with (
        informers.in_process() as informer,
        informers.calling(informer.port, options=[("grpc.http2.bdp_probe", 0)]) as slow,
        informer.following(node) as prompt,
    ):
        stalled = slow.watch()
        await stalled.read()
        for step in range(30):
            await label(kube, node, step)
            await eventually(lambda step=step: prompt.nodes[node].labels.get("step") == str(step))
        events = 1
        while (await stalled.read()).node.labels.get("step") != "29":
            events += 1
    assert events < 10


async def test_lists_come_in_pages_that_a_default_client_accepts(informers, kube, redis_url, redis):
    names = [f"node-{number}" for number in range(5)]
    for name in names:
        await add_node(kube, name)
        await store_report(redis, report(name, devices=DevicesReport(unmatched={"x": "x" * 10**6})))
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        for size, lengths in ((2, [2, 2, 1]), (0, [3, 2])):
            pages = await informer.pages(size)
            assert [len(page.nodes) for page in pages] == lengths
            assert [state.name for page in pages for state in page.nodes] == names
        assert await code_of(informer.pages(-1)) == Code.INVALID_ARGUMENT
        assert await code_of(informer.get("")) == Code.INVALID_ARGUMENT
        assert await code_of(informer.get("absent")) == Code.NOT_FOUND
        assert await code_of(informer.get("x" * 100_000)) == Code.RESOURCE_EXHAUSTED


async def test_a_claim_gives_its_volume_until_it_is_deleted(informers, kube):
    spec = {
        "volumeName": "disk-7",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    metadata = {"namespace": "default", "name": unique("data")}
    await kube.create(VOLUME_CLAIMS, {"metadata": metadata, "spec": spec})
    async with informers.in_process() as informer:

        async def volume_is(expected):
            request = api.GetVolumeNameRequest(**metadata)
            reply = await informer.stub.GetVolumeName(request, **informer.options)
            return reply.volume_name == expected

        assert await volume_is("disk-7")
        release = {"metadata": {"finalizers": None}}
        await kube.patch(VOLUME_CLAIMS, metadata["name"], release, namespace="default")
        await kube.delete(VOLUME_CLAIMS, metadata["name"], namespace="default")
        await eventually(lambda: volume_is(""))


async def test_every_method_refuses_a_caller_without_the_right(informers, api_server, node):
    refusals = [
        ("", Code.UNAUTHENTICATED),
        ("not-a-token", Code.UNAUTHENTICATED),
        (token_for(api_server, audience=""), Code.UNAUTHENTICATED),
        (token_for(api_server, audience="elsewhere"), Code.UNAUTHENTICATED),
        (token_for(api_server, "bayplan-informer"), Code.PERMISSION_DENIED),
    ]
    async with informers.in_process() as informer:
        for token, expected in refusals:
            async with informers.calling(informer.port, token) as caller:
                calls = [
                    caller.get(node),
                    caller.list(),
                    caller.watch().read(),
                    caller.stub.GetVolumeName(api.GetVolumeNameRequest(), **caller.options),
                ]
                assert [await code_of(call) for call in calls] == [expected] * 4


async def test_a_right_can_cover_one_node_and_be_taken_away(informers, api_server, kube, node):
    name, bindings = unique("tenant"), Resource(RBAC, "v1", "clusterrolebindings")
    account = {"name": name, "namespace": NAMESPACE}
    rule = {"apiGroups": ["bayplan.dev"], "resources": ["nodestates"], "resourceNames": [node]}
    await kube.create(Resource("", "v1", "serviceaccounts"), {"metadata": account})
    role = {"metadata": {"name": name}, "rules": [{**rule, "verbs": ["get", "watch"]}]}
    await kube.create(Resource(RBAC, "v1", "clusterroles"), role)
    binding = {
        "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", **account}],
    }
    await kube.create(bindings, binding)
    async with (
        informers.in_process("--auth-cache-ttl=100ms") as informer,
        informers.calling(informer.port, token_for(api_server, name)) as tenant,
    ):
        await tenant.until(node)
        for call in (tenant.get("other"), tenant.list(), tenant.watch().read()):
            assert await code_of(call) == Code.PERMISSION_DENIED
        watch = tenant.watch(node)
        assert (await watch.read()).node.name == node
        await kube.delete(bindings, name)

        async def is_cut_off():
            await label(kube, node, unique("step"))
            return await code_of(watch.read()) == Code.PERMISSION_DENIED

        await eventually(is_cut_off)


async def test_the_certificate_is_replaced_without_a_restart(informers, node, tmp_path):
    for part in ("crt", "key"):
        shutil.copy(informers.pki / f"informer.{part}", tmp_path / f"tls.{part}")
    (renewal := Authority(tmp_path / "renewal")).issue("tls", hosts=["127.0.0.1"])
    flags = [f"--tls-cert-file={tmp_path}/tls.crt", f"--tls-key-file={tmp_path}/tls.key"]
    async with informers.in_process(*flags) as informer:

        async def is_trusted_by(folder):
            async with calling(informer.port, folder / "ca.crt", informers.token) as caller:
                return await code_of(caller.get(node)) == Code.OK

        assert not await is_trusted_by(renewal.folder)
        (renewal.folder / "tls.crt").replace(tmp_path / "tls.crt")
        assert await is_trusted_by(informers.pki), "half a pair must not be taken up"
        (renewal.folder / "tls.key").replace(tmp_path / "tls.key")
        assert await is_trusted_by(renewal.folder)


@pytest.mark.parametrize("with_redis", [False, True], ids=["no Redis", "Redis is down"])
async def test_a_pinned_informer_keeps_one_node(informers, kube, node, short_tmp, with_redis):
    await add_node(kube, "other")
    flags = [f"--redis-url=unix://{short_tmp}/absent.sock"] if with_redis else []
    async with informers.in_process(f"--node-name={node}", *flags) as informer:
        (state,) = (await informer.list()).values()
        assert (state.name, state.has_synced) == (node, True)
        assert NOT_DEPLOYED not in {each.freshness for each in state.reports}
        with pytest.raises(grpc.aio.AioRpcError, match=f"pinned to {node}"):
            await informer.get("other")
