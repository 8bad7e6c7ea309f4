"""The public client, given an address, a CA and a token, as in a pod."""

from contextlib import aclosing, suppress

import grpc
import pytest

from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.common.kube.resources import NODES
from bayplan.informer.client import NoSuchNodeError, NotDeployedError, UnreachableError, connect
from bayplan.informer.report_store import store_report
from testkit.informer import add_node, add_pod, report, unique
from testkit.waiting import eventually


@pytest.fixture
async def served(informers, redis_url, monkeypatch, tmp_path):
    (token := tmp_path / "token").write_text(informers.token + "\n")
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        monkeypatch.setenv("BAYPLAN_INFORMER_ADDRESS", informer.address)
        monkeypatch.setenv("BAYPLAN_INFORMER_CA_FILE", str(informers.pki / "ca.crt"))
        monkeypatch.setenv("BAYPLAN_INFORMER_TOKEN_FILE", str(token))
        yield token


async def test_a_watch_outlives_a_report_that_lists_every_replica(
    api_server, kube, node, served, redis
):
    """As the first release's device plugin writes it."""
    ids = [{"resource": "example.com/fuse", "id": f"{number:064}"} for number in range(60_000)]
    large = DevicesReport(devices=ids)
    assert large.ByteSize() > 4 << 20
    async with connect(api_server.kubeconfig) as informer, aclosing(informer.watch()) as watch:
        assert [each.name for each in await anext(watch)] == [node]
        await store_report(redis, report(node, devices=large))
        while not (await anext(watch))[0].reports[0].report.devices.devices:
            pass
        await add_pod(kube, node, "web")
        while not (state := (await anext(watch))[0]).pods:
            pass
    assert len(state.reports[0].report.devices.devices) == 60_000


async def test_each_failure_has_its_own_error(api_server, served, monkeypatch):
    async def ask(name=""):
        async with connect(api_server.kubeconfig) as informer:
            await informer.nodes(name)

    with pytest.raises(NoSuchNodeError, match="there is no node 'absent'"):
        await ask("absent")
    served.write_text("expired")
    with pytest.raises(UnreachableError, match="token"):
        await ask()
    monkeypatch.delenv("BAYPLAN_INFORMER_ADDRESS")
    with pytest.raises(NotDeployedError, match="in namespace bayplan-system"):
        await ask()


@pytest.mark.slow  # The API server remembers a token's review for a while.
async def test_a_watch_ends_with_its_token_and_the_client_goes_on_under_a_new_one(
    api_server, informers, kube, node, monkeypatch, tmp_path
):
    def token_until_deleted(name):
        return api_server.token("cli", node=name, audience="bayplan-informer")

    await add_node(kube, "doomed")
    (token := tmp_path / "token").write_text(token_until_deleted("doomed"))
    async with (
        informers.in_process("--auth-cache-ttl=100ms") as served,
        informers.calling(served.port, token.read_text()) as plain,
    ):
        monkeypatch.setenv("BAYPLAN_INFORMER_ADDRESS", served.address)
        monkeypatch.setenv("BAYPLAN_INFORMER_CA_FILE", str(informers.pki / "ca.crt"))
        monkeypatch.setenv("BAYPLAN_INFORMER_TOKEN_FILE", str(token))
        call = plain.watch(node)
        await call.read()
        async with connect(api_server.kubeconfig) as informer, aclosing(informer.watch()) as watch:
            assert len(await anext(watch)) == 2
            token.write_text(informers.token)
            await kube.delete(NODES, "doomed")

            async def has_ended():
                await kube.patch(NODES, node, {"metadata": {"labels": {"step": unique("step")}}})
                with suppress(grpc.aio.AioRpcError):
                    await call.read()
                return call.done()

            await eventually(has_ended, within=30)
            assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
            await add_pod(kube, node, "web")
            while not (states := await anext(watch))[0].pods:
                pass
    assert [each.name for each in states] == [node]
