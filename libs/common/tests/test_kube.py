import asyncio
import json
import ssl
import sys
import uuid
from urllib.parse import parse_qsl, urlsplit

import pytest
from cryptography import x509

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import CONCURRENT_REQUESTS, ApiError, KubeClient
from bayplan.common.kube.credentials import NoClusterError, load_credentials
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import AnyObject, KubeObject, Pod, shareable_annotations
from bayplan.common.kube.resources import EVENTS, PODS, Resource
from bayplan.common.kubelet.layout import pod_cgroup_dir
from bayplan.common.kubelet.stub import KubeletError, KubeletStub, kubelet_tls
from bayplan.sandbox.pki import Authority, write_kubeconfig
from testkit.scripted_https import scripted_https
from testkit.waiting import eventually

CONFIG_MAPS = Resource("", "v1", "configmaps")


@pytest.fixture
async def tasks():
    async with Supervisor() as supervisor:
        yield supervisor


@pytest.fixture
def authority(tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server", hosts=["127.0.0.1"])
    (tmp_path / "token").write_text("first")
    return authority


def credentials_for(authority, port):
    pki, server = authority.folder, f"https://127.0.0.1:{port}"
    user = {"tokenFile": "token"}
    return load_credentials(write_kubeconfig(pki / "config", server=server, pki=pki, user=user))


def listing(version, *names):
    items = [{"metadata": {"name": name, "uid": name}} for name in names]
    return {"metadata": {"resourceVersion": version}, "items": items}


def following(tasks, client, resource, **options):
    changes = []

    def note(old, new):
        changes.append((old and old.metadata.name, new and new.metadata.name))

    watch = ListWatch(client, resource, KubeObject, on_change=note, **options)
    tasks.start("watch", watch.run)
    return watch, changes


@pytest.mark.parametrize("gather", [0, 0.2])
async def test_a_real_server_is_followed_through_changes(kube, tasks, gather):
    name = f"test-{uuid.uuid4()}"
    fields = f"metadata.name={name}"
    watch, changes = following(tasks, kube, CONFIG_MAPS, fields=fields, gather=gather)
    await watch.synced.until(bool)
    await kube.create(CONFIG_MAPS, {"metadata": {"name": name, "namespace": "default"}})
    # A line separator inside a string must not split the event.
    annotated = {"metadata": {"annotations": {"a": "x\u2028y\x85"}}}
    await kube.patch(CONFIG_MAPS, name, annotated, namespace="default")
    await kube.delete(CONFIG_MAPS, name, namespace="default")
    await eventually(lambda: changes == [(None, name), (name, name), (name, None)])
    assert await kube.find(CONFIG_MAPS, name, AnyObject, namespace="default") is None


async def test_a_resource_that_is_not_served_is_empty(kube, tasks):
    watch, _ = following(tasks, kube, Resource("absent.example.com", "v1", "things"))
    await watch.synced.until(bool)
    assert (watch.served.value, watch.objects.value) == (False, {})
    assert await kube.served_versions("absent.example.com") == []
    assert await kube.served_versions("apps") == ["v1"]


async def test_an_unknown_field_is_refused_with_the_servers_reason(kube):
    with pytest.raises(ApiError, match=r"400.*unknown field"):
        await kube.create(CONFIG_MAPS, {"metadata": {"name": "a", "namespace": "default"}, "x": 1})


async def test_an_event_is_recorded_once(kube, tasks):
    name = f"pod-{uuid.uuid4()}"
    recorder = EventRecorder(kube, component="test", node_name="n1")
    for reason in ("Same", "Same", "Last"):
        recorder.record(Subject(name=name, namespace="default"), reason, "message")
    tasks.start("events", recorder.run)

    async def reasons():
        found = await kube.list_all(EVENTS, dict, fields=f"involvedObject.name={name}")
        return [event["reason"] for event in found.items] == ["Same", "Last"]

    await eventually(reasons)


async def test_a_deletion_during_an_expired_watch_is_delivered(authority, tasks):
    expired = {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
    script = [(200, listing("1", "a", "b")), (200, expired), (200, listing("9", "b")), "silence"]
    async with (
        scripted_https(authority, script) as server,
        KubeClient(credentials_for(authority, server.port)) as client,
    ):
        _, changes = following(tasks, client, PODS)
        await eventually(lambda: changes == [(None, "a"), (None, "b"), ("a", None)])


async def test_a_silent_watch_resumes_from_its_last_bookmark(authority, tasks):
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "5"}}}
    script = [(200, listing("1")), (200, bookmark), "silence", "silence"]
    async with (
        scripted_https(authority, script) as server,
        KubeClient(credentials_for(authority, server.port)) as client,
    ):
        following(tasks, client, PODS, silence=0.5)
        await eventually(lambda: len(server.requests) >= 4)
    queries = [dict(parse_qsl(urlsplit(target).query)) for target, _ in server.requests]
    assert [query.get("resourceVersion") for query in queries[:4]] == [None, "1", "5", "5"]


async def test_a_swapped_token_is_read_again_and_a_429_is_retried(authority):
    script = [(200, {}), (401, {}), (429, {}), (200, {"metadata": {"name": "a"}})]
    async with (
        scripted_https(authority, script) as server,
        KubeClient(credentials_for(authority, server.port)) as client,
    ):
        await client.get(PODS, "a", Pod)
        (authority.folder / "token").write_text("second")
        assert (await client.get(PODS, "a", Pod)).metadata.name == "a"
    assert [token for _, token in server.requests] == ["first", "first", "second", "second"]


async def test_a_call_over_the_limit_waits_for_a_place_that_a_cancelled_one_leaves(authority):
    script = [*["silence"] * CONCURRENT_REQUESTS, (200, {})]
    async with (
        scripted_https(authority, script) as server,
        KubeClient(credentials_for(authority, server.port)) as client,
    ):
        stuck = [asyncio.create_task(client.request("GET", "/stuck")) for _ in script[:-1]]
        await eventually(lambda: len(server.requests) == len(stuck))
        waiting = asyncio.create_task(client.request("GET", "/waiting"))
        # Unhindered, it would have arrived before a later call elsewhere is answered.
        async with (
            scripted_https(authority, [(200, {})]) as other,
            KubeClient(credentials_for(authority, other.port)) as unhindered,
        ):
            await unhindered.request("GET", "/later")
        assert len(server.requests) == len(stuck)
        for call in stuck:
            call.cancel()
        assert await waiting == b"{}\n"


async def test_kubelets_certificate_is_checked_and_the_error_gives_the_fix(authority, tmp_path):
    kubelets_own = Authority(tmp_path / "kubelet")
    kubelets_own.issue("server", hosts=["worker"])
    credentials = credentials_for(authority, 1)

    async def ask(server_name="", **trust):
        tls = kubelet_tls(credentials, **trust)
        async with KubeletStub(
            "127.0.0.1", server.port, tls=tls, server_name=server_name, timeout=30
        ) as stub:
            return await stub.get_all_pods()

    ca_file = kubelets_own.folder / "ca.crt"
    async with scripted_https(kubelets_own, [(200, listing("1", "a"))] * 3) as server:
        for trust in ({}, {"ca_file": ca_file}):
            with pytest.raises(KubeletError, match="serverTLSBootstrap"):
                await ask(**trust)
        assert len(await ask("worker", ca_file=ca_file)) == 1
        kubelets_own.issue("server", hosts=["worker"])
        server.reload_certificate()
        assert len(await ask("worker", ca_file=ca_file)) == 1
        assert len(await ask(verify=False)) == 1


async def test_no_cluster_and_a_broken_kubeconfig_differ(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(NoClusterError):
        load_credentials()
    for content in ("", "[", json.dumps({"clusters": [], "contexts": []})):
        await asyncio.to_thread((tmp_path / "config").write_text, content)
        with pytest.raises(ConfigError, match="as a kubeconfig"):
            load_credentials(tmp_path / "config")


def test_kubeconfigs_are_merged_and_the_first_wins(authority, monkeypatch):
    users = authority.folder / "users/config"
    users.parent.mkdir()
    users.write_text("users: [{name: me, user: {tokenFile: mine}}]\ncontexts: null")
    rest = authority.folder / "rest"
    rest.write_text(
        "current-context: here\n"
        "contexts: [{name: here, context: {cluster: c, user: me}}]\n"
        "clusters: [{name: c, cluster: {server: 'https://c', certificate-authority: ca.crt}}]\n"
        "users: [{name: me, user: {token: other}}]"
    )
    monkeypatch.setenv("KUBECONFIG", f"{users}:{rest}")
    found = load_credentials()
    assert (found.server, found.config.user.token_file) == ("https://c", f"{users.parent}/mine")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo session expired >&2; exit 1", "cannot log in: .*session expired"),
        ("echo nonsense", "cannot log in: the plugin gave no token"),
        ("echo $KUBERNETES_EXEC_INFO >&2; exit 1", r'"client.authentication.k8s.io/v1"'),
    ],
)
async def test_a_login_plugin_that_fails_is_quoted(authority, script, message):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    user, pki = {"exec": plugin | {"args": ["-c", script]}}, authority.folder
    async with scripted_https(authority, []) as server:
        address = f"https://127.0.0.1:{server.port}"
        config = write_kubeconfig(pki / "config", server=address, pki=pki, user=user)
        async with KubeClient(load_credentials(config)) as client:
            with pytest.raises(ApiError, match=message):
                await client.request("GET", "/")


def test_last_applied_configuration_is_never_shared():
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "x", "bayplan.dev/a": "b"}
    assert shareable_annotations(annotations) == {"bayplan.dev/a": "b"}


@pytest.mark.parametrize(
    ("qos", "systemd", "folder"),
    [
        ("Guaranteed", False, "kubepods/poda-b"),
        ("Burstable", False, "kubepods/burstable/poda-b"),
        ("Guaranteed", True, "kubepods.slice/kubepods-poda_b.slice"),
        (
            "BestEffort",
            True,
            "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-poda_b.slice",
        ),
    ],
)
def test_pod_cgroup_folders(qos, systemd, folder):
    assert pod_cgroup_dir("a-b", qos, systemd=systemd) == folder


async def test_a_ca_with_no_key_usage_is_trusted_as_kubectl_trusts_it(tmp_path, monkeypatch):
    """MicroK8s has made such CAs. Before Python 3.13 the test must ask for that release's rules."""
    create, add = ssl.create_default_context, x509.CertificateBuilder.add_extension

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def but_key_usage(builder, extension, critical):
        return (
            builder if isinstance(extension, x509.KeyUsage) else add(builder, extension, critical)
        )

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", strict)
    monkeypatch.setattr(x509.CertificateBuilder, "add_extension", but_key_usage)
    authority = Authority(tmp_path)
    authority.issue("server", hosts=["127.0.0.1"])
    (tmp_path / "token").write_text("first")
    async with scripted_https(authority, []) as server:
        credentials = credentials_for(authority, server.port)
        for tls in (credentials.tls, kubelet_tls(credentials)):
            _, writer = await asyncio.open_connection("127.0.0.1", server.port, ssl=tls)
            assert writer.get_extra_info("peercert")["subjectAltName"] == (
                ("IP Address", "127.0.0.1"),
            )
            writer.close()
