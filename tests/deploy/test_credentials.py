"""Credentials made with the Job's own rights, and a real Redis set up as deploy/ does."""

import base64
import re
import subprocess
import sys

import pytest
from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, NoPermissionError
from redis.exceptions import ConnectionError as RedisConnectionError

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.informer.report_store import load_report, store_report
from bayplan.sandbox import toolchain
from bayplan.sandbox.options import NAMESPACE
from bayplan.sandbox.pki import write_kubeconfig
from testkit.manifests import copy_of_deploy, pod_specs, render, write_overlay
from testkit.processes import accepts, free_port, running
from testkit.waiting import wait_for

JOB = "bayplan-redis-credentials"


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    deploy = copy_of_deploy(tmp_path_factory.mktemp("redis"))
    components = ["redis"]
    return render(write_overlay(deploy, "x", resources=["base/common"], components=components))


@pytest.fixture(scope="module")
def run_job(api_server, objects):
    kinds = ("Namespace", "ServiceAccount", "Role", "RoleBinding", "Secret", "ConfigMap")
    api_server.apply([each for (kind, _), each in objects.items() if kind in kinds])
    kubeconfig = write_kubeconfig(
        api_server.pki / f"{JOB}.kubeconfig",
        server=api_server.server,
        pki=api_server.pki,
        user={"token": api_server.token(JOB.removeprefix("bayplan-"))},
    )
    [container] = pod_specs(objects)[JOB]["containers"]

    def run_job(*arguments):
        command = [sys.executable, *container["command"][1:], *(arguments or container["args"])]
        command += [f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}"]
        return subprocess.run(command, capture_output=True, text=True)

    first = run_job()
    assert first.returncode == 0, first.stderr
    return run_job


def secret(api_server, name):
    data = api_server.read(f"/api/v1/namespaces/{NAMESPACE}/secrets/{name}")["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def test_running_again_changes_no_credential(api_server, run_job):
    names = ["bayplan-redis-informer", "bayplan-redis-tls"]
    before = [secret(api_server, name) for name in names]
    assert run_job().returncode == 0
    assert [secret(api_server, name) for name in names] == before


def test_the_job_can_touch_no_other_secret(run_job):
    refused = run_job("--password-in=bayplan-informer-tls")
    assert refused.returncode == 2
    assert "forbidden" in refused.stderr


def test_a_secret_that_holds_something_else_is_refused(run_job):
    refused = run_job("--password-in=bayplan-redis-tls")
    assert refused.returncode == 2
    assert "Secret bayplan-redis-tls lacks password, sha256" in refused.stderr


@pytest.fixture
def redis_as(api_server, objects, run_job, short_tmp):
    """Connects as a user to a server that has the shipped configuration, on a loopback port."""
    [container] = pod_specs(objects)["bayplan-redis"]["containers"]
    sources = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"]}
    known = {name: secret(api_server, s["name"])[s["key"]] for name, s in sources.items()}
    users = [re.sub(r"\$\((\w+)\)", lambda m: known[m[1]], word) for word in container["args"]]
    [files] = [each["data"] for (_, name), each in objects.items() if "redis-server-" in name]
    for name, content in secret(api_server, "bayplan-redis-tls").items():
        (short_tmp / name).write_text(content)
    config = files["redis.conf"].replace("/etc/redis-tls", str(short_tmp))
    (short_tmp / "redis.conf").write_text(config)
    port = free_port()
    command = [toolchain.program("redis-server"), short_tmp / "redis.conf", *users]
    command += ["--bind", "127.0.0.1", "--tls-port", str(port)]

    def redis_as(user, *, tls=True):
        password = user and secret(api_server, f"bayplan-redis-{user}")["password"]
        # The certificate names the Service, and not this address.
        trust = {"ssl_ca_certs": short_tmp / "ca.crt", "ssl_check_hostname": False}
        return Redis(
            host="127.0.0.1",
            port=port,
            username=user,
            password=password,
            ssl=tls,
            retry=None,
            **trust,
        )

    with running(command, log=short_tmp / "log", cwd=short_tmp) as server:
        wait_for(lambda: accepts(port) or server.poll() is not None)
        assert server.poll() is None, (short_tmp / "log").read_text()
        yield redis_as


async def test_redis_takes_only_the_informer_over_tls_and_is_administered_by_nobody(redis_as):
    report = Report(node="a", service="orm")
    async with redis_as("informer") as informer:
        await store_report(informer, report)
        assert await load_report(informer, "a", "orm") == report
        with pytest.raises(NoPermissionError):
            await informer.config_set("maxmemory", 0)
    async with redis_as(None) as stranger, redis_as("informer", tls=False) as in_clear:
        with pytest.raises(AuthenticationError):
            await stranger.ping()
        with pytest.raises(RedisConnectionError):
            await in_clear.ping()
