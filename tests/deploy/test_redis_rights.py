"""The rights that the manual tells people to give, on each kind of Redis."""

import hashlib
import re
from contextlib import contextmanager

import pytest
from redis.exceptions import NoPermissionError

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.informer.cache import CHANNELS
from bayplan.informer.redis_client import cache_key, check_redis_url, connect_redis
from bayplan.informer.report_store import load_report, store_report
from testkit import redis_setups
from testkit.manifests import DEPLOY, pod_specs, render
from testkit.waiting import eventually

PASSWORD = "secret"
KINDS = {
    "standalone": (redis_setups.standalone, ""),
    "database 3": (redis_setups.standalone, "/3"),
    "sentinel": (redis_setups.sentinel, "/3"),
    "cluster": (redis_setups.cluster, ""),
}


@pytest.fixture(scope="module")
def users():
    """The words after each `--user` of the shipped server."""
    spec = pod_specs(render(DEPLOY / "components/redis/server"))["bayplan-redis"]
    digest = hashlib.sha256(PASSWORD.encode()).hexdigest()
    line = re.sub(r"\$\(\w+\)", digest, " ".join(spec["containers"][0]["args"]))
    return [user.split() for user in line.split("--user")[1:]]


@contextmanager
def redis_with(users, kind):
    arrangement, database = KINDS[kind]
    with arrangement() as setup:
        for server in setup.servers:
            for user in users:
                redis_setups.command(server, "ACL", "SETUSER", *user)
        yield lambda user: connect_redis(
            setup.url.replace("://", f"://{user}:{PASSWORD}@") + database
        )


@pytest.mark.parametrize("kind", KINDS)
async def test_a_report_is_stored_and_announced(kind, users):
    # On Cluster, these fall on different servers.
    reports = [Report(node=name, service="orm") for name in "abc"]
    with redis_with(users, kind) as connect_as:
        async with (
            connect_as("informer") as informer,
            informer.pubsub() as announcements,
        ):
            await announcements.psubscribe(CHANNELS)
            await eventually(announcements.get_message)
            for report in reports:
                await store_report(informer, report)
                assert (await eventually(announcements.get_message))["data"] == b"orm"
                assert await load_report(informer, report.node, "orm") == report
                state = cache_key("state", report.node)
                assert await informer.eval("return redis.call('HSET', KEYS[1], 1, 1)", 1, state)


@pytest.mark.parametrize("right", ["cluster|slots", "command"])
async def test_a_right_that_cluster_lacks_is_named(right, users):
    fewer = [[*user, f"-{right}"] for user in users]
    with (
        redis_with(fewer, "cluster") as connect_as,
        pytest.raises(NoPermissionError, match=re.escape(f"'{right}'")),
    ):
        async with connect_as("informer") as informer:
            await store_report(informer, Report(node="a", service="orm"))


async def test_a_url_may_name_the_pods_namespace(redis_url, monkeypatch):
    url = redis_url.replace("127.0.0.1", "$(POD_NAMESPACE)")
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    with pytest.raises(ValueError, match="that variable is not set"):
        check_redis_url(url)
    monkeypatch.setenv("POD_NAMESPACE", "localhost")
    async with connect_redis(url) as redis:
        assert await redis.ping()
