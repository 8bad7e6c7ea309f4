"""What the shipped accounts may ask of a real API server."""

import pytest

from bayplan.cli.doctor.rights import check_confinement
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import Key, KubeObject
from bayplan.common.kube.resources import CONFIG_MAPS, NODES, PODS, Resource
from bayplan.common.kubelet.pod_sync import request_sync
from bayplan.common.reports.view import NODE_SERVICES
from testkit.api_server import running_api_server
from testkit.informer import NAMESPACE, add_node, add_pod
from testkit.manifests import DEPLOY
from testkit.waiting import eventually

CLAIMS = Resource("resource.k8s.io", "v1", "resourceclaims")
SLICES = Resource("resource.k8s.io", "v1", "resourceslices")


@pytest.fixture(scope="module")
def api_server():
    with running_api_server() as server:
        server.confines_nodes = True
        yield server


@pytest.fixture(autouse=True)
async def _two_nodes(kube):
    if await kube.find(NODES, "mine", KubeObject):
        return
    for node in ("mine", "theirs"):
        await add_node(kube, node)
        await kube.create(CLAIMS, {"metadata": {"name": node, "namespace": "default"}, "spec": {}})
        claims = [{"name": "device", "resourceClaimName": node}]
        await add_pod(kube, node, node, spec={"resourceClaims": claims})
        await kube.create(SLICES, a_slice(node, node))


def a_slice(name, node):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "devices.bayplan.dev", "nodeName": node, "pool": pool}
    return {"metadata": {"name": name}, "spec": spec}


def client(api_server, service, *, as_node):
    kubeconfig = api_server.kubeconfig_for(service, node="mine")
    return KubeClient(load_credentials(kubeconfig, as_node=as_node))


async def status(call):
    try:
        await call
    except ApiError as error:
        return error.status
    return 200


async def comes_to_be_allowed(call):
    """The authorizers learn of new roles and objects by watches of their own."""

    async def allowed():
        return await status(call()) == 200

    await eventually(allowed)


def pods_on(kube, node):
    return kube.list_all(PODS, KubeObject, fields=node and f"spec.nodeName={node}")


def evict(kube, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = PODS.path(pod, namespace="default", subresource="eviction")
    return kube.request("POST", path, query={"dryRun": "All"}, body=eviction)


@pytest.mark.parametrize("service", NODE_SERVICES)
async def test_a_service_reads_its_own_nodes_pods_and_no_others(service, api_server):
    async with client(api_server, service, as_node="mine") as kube:
        await comes_to_be_allowed(lambda: pods_on(kube, "mine"))
        assert [pod.metadata.name for pod in (await pods_on(kube, "mine")).items] == ["mine"]
    for identity in ("mine", "theirs", ""):
        async with client(api_server, service, as_node=identity) as kube:
            assert await status(pods_on(kube, "theirs")) == 403
            assert await status(pods_on(kube, "")) == 403
            assert await status(kube.get(NODES, "theirs", KubeObject)) == 403
            assert await status(evict(kube, "theirs")) == 403


@pytest.mark.parametrize("service", ["dra-driver", "orm"])
async def test_a_driver_reaches_only_its_own_nodes_claims_and_slices(service, api_server):
    async with client(api_server, service, as_node="mine") as kube:

        def claim(name):
            return kube.get(CLAIMS, name, KubeObject, namespace="default")

        await comes_to_be_allowed(lambda: claim("mine"))
        assert await status(evict(kube, "mine")) == 200
        assert await status(kube.create(SLICES, a_slice(service, "mine"))) == 200
        await comes_to_be_allowed(lambda: kube.delete(SLICES, service))

        assert await status(claim("theirs")) == 403
        assert await status(kube.list_all(CLAIMS, KubeObject)) == 403
        assert await status(kube.list_all(SLICES, KubeObject)) == 403
        assert await status(kube.create(SLICES, a_slice("other", "theirs"))) == 403
        assert await status(kube.delete(SLICES, "theirs")) == 403
        # A driver reclaims the devices of a claim that has gone, and only waits after an error.
        assert await kube.find(CLAIMS, "gone", KubeObject, namespace="default") is None
    async with client(api_server, service, as_node="theirs") as kube:
        assert await status(kube.find(CLAIMS, "theirs", KubeObject, namespace="default")) == 403


@pytest.mark.parametrize("service", NODE_SERVICES)
async def test_only_a_driver_annotates_its_nodes_pods_and_none_changes_a_spec(service, api_server):
    mine, theirs = Key("default", "mine"), Key("default", "theirs")
    async with client(api_server, service, as_node="mine") as kube:
        await comes_to_be_allowed(lambda: pods_on(kube, "mine"))
        allowed = service in ("dra-driver", "orm")
        assert await status(request_sync(kube, mine)) == (200 if allowed else 403)
        assert await status(request_sync(kube, theirs)) == 403
        assert await status(kube.patch(PODS, "mine", {}, namespace="default")) == 403
    async with client(api_server, service, as_node="") as kube:
        assert await status(request_sync(kube, mine)) == 403


@pytest.mark.parametrize("service", ["device-plugin", "dra-driver", "orm"])
async def test_a_service_changes_one_annotation_of_its_own_pod(service, api_server, kube):
    api_server.grant_rights([service])
    own, other = Key(NAMESPACE, service), Key(NAMESPACE, f"beside-{service}")
    for key in (own, other):
        spec = {"serviceAccountName": f"bayplan-{service}"}
        await add_pod(kube, "theirs", key.name, namespace=NAMESPACE, spec=spec, labels={"a": "b"})
    kubeconfig = api_server.kubeconfig_for(service, pod=own.name)
    async with KubeClient(load_credentials(kubeconfig)) as itself:

        async def is_refused():
            return await status(request_sync(itself, other)) == 422

        await eventually(is_refused)
        for _ in range(2):
            await request_sync(itself, own)
        for change in (
            {"status": {"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}]}},
            {"metadata": {"labels": {"a": "c"}}},
            {"metadata": {"labels": None}},
            {"metadata": {"annotations": {"other": "x"}}},
            {"metadata": {"finalizers": ["example.com/stay"]}},
        ):
            with pytest.raises(ApiError, match="may change nothing"):
                await itself.patch(
                    PODS, own.name, change, namespace=NAMESPACE, subresource="status"
                )
        assert await status(itself.list_all(CONFIG_MAPS, KubeObject, namespace=NAMESPACE)) == 403


async def test_doctor_says_which_rights_are_in_force(api_server, kube):
    async def verdict():
        [found] = [each async for each in check_confinement(kube, NAMESPACE, ["orm"])]
        return found.level

    api_server.grant_rights(["orm"])
    assert await verdict() == "ok"
    wider = DEPLOY / "base/before-1.36"
    api_server.kubectl("apply", "--kustomize", wider)

    async def warns():
        return await verdict() == "warning"

    await eventually(warns)
    api_server.kubectl("delete", "--kustomize", wider)
