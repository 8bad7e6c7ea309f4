"""What one node's services hold, on the real images: their own tokens, and their own mounts."""

import json
import re

import pytest

from bayplan.common.reports.view import NODE_SERVICES
from bayplan.sandbox.network import Addresses
from bayplan.sandbox.options import DEMO, NAMESPACE, NODE_NAME
from testkit.deployment import deploying
from testkit.manifests import write_overlay
from testkit.sandbox import pod
from testkit.waiting import wait_for

MINE, THEIRS = "sandbox-2", NODE_NAME
PYTHON = "/opt/bayplan/bin/python"
SECRET = "only-for-its-pod"
CHECKS = """
import asyncio, json, os, ssl, sys
from pathlib import Path
import grpc, httpx2 as httpx
from bayplan.api.informer.v1 import informer_pb2, informer_pb2_grpc
from bayplan.api.report.v1 import intake_pb2_grpc, report_pb2
from bayplan.common.reports.sender import pieces_of

service, mine, theirs, their_address, namespace = sys.argv[1:]
account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
own = {"Authorization": "Bearer " + (account / "token").read_text()}
server = "https://" + os.environ["KUBERNETES_SERVICE_HOST"]
http = httpx.Client(verify=ssl.create_default_context(cafile=account / "ca.crt"))

def pods(node, identity):
    headers = own | ({"Impersonate-User": "system:node:" + identity} if identity else {})
    query = {"fieldSelector": "spec.nodeName=" + node} if node else {}
    return http.get(server + "/api/v1/pods", params=query, headers=headers).status_code

def get(url, **headers):
    return http.get(url, headers=own | headers).status_code

async def informer():
    folder = Path("/etc/bayplan-informer")
    trust = grpc.ssl_channel_credentials((folder / "ca.crt").read_bytes())
    bearer = [("authorization", "Bearer " + (folder / "token").read_text())]
    async with grpc.aio.secure_channel(f"bayplan-informer.{namespace}.svc:7443", trust) as channel:
        send = intake_pb2_grpc.ReportIntakeServiceStub(channel).SendReports(metadata=bearer)
        await send.read()
        await send.write(*pieces_of(report_pb2.Report(node=theirs, service=service)))
        request = informer_pb2.GetNodeRequest(name=theirs)
        read = informer_pb2_grpc.InformerServiceStub(channel).GetNode(request, metadata=bearer)
        return [(await call.code()).name for call in (send, read)]

async def redis():
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    reader, writer = await asyncio.open_connection(f"bayplan-redis.{namespace}.svc", 6379, ssl=tls)
    writer.write(b"DBSIZE\\r\\n")
    return (await reader.readline()).split()[0].decode()

as_mine = {"Impersonate-User": "system:node:" + mine}
print(json.dumps({
    "own pods": pods(mine, mine),
    "other pods": [pods(n, i) for n in (theirs, "") for i in (mine, theirs, "")],
    "their kubelet": [
        httpx.get(f"https://{their_address}:10250/pods/", headers=own, verify=False).status_code,
        get(f"{server}/api/v1/nodes/{theirs}/proxy/pods/"),
        get(f"{server}/api/v1/nodes/{theirs}/proxy/pods/", **as_mine),
    ],
    "the secret": [
        get(server + "/api/v1/namespaces/default/secrets/secret", **headers)
        for headers in ({}, as_mine)
    ],
    "their report": asyncio.run(informer()),
    "redis": asyncio.run(redis()),
}))
"""
SEARCH = """
import importlib.util, json, os, sys
from pathlib import Path

secret, *folders = sys.argv[1:]
files = [Path(top, n) for each in folders for top, _, names in os.walk(each) for n in names]

def holding(text):
    return [str(file) for file in files if file.is_file() and text.encode() in file.read_bytes()]

print(json.dumps({
    "secrets": holding(secret) + holding("PRIVATE KEY"),
    "certificates": bool(holding("BEGIN CERTIFICATE")),
    "of kubelet's": sorted(set(os.listdir("/var/lib/kubelet")) - {"plugins", "plugins_registry"}),
    "redis": bool(importlib.util.find_spec("redis")),
}))
"""
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def deployment():
    """Each node has a pod with a device and a Secret. The informer and Redis are on the first."""
    with deploying(nodes=2, logs="confinement") as deployment:
        node = deployment.node
        deployment.inventory.write_text((DEMO / "inventory.yaml").read_text())
        place = {"op": "add", "path": "/spec/template/spec/nodeName", "value": THEIRS}
        patches = [{"target": {"kind": "Deployment|Job"}, "patch": json.dumps([place])}]
        write_overlay(
            deployment.deploy,
            "mine",
            resources=["overlays/full"],
            components=["monitoring"],
            patches=patches,
        )
        deployment.install("overlays/mine", within=180)
        node.kubectl("create", "secret", "generic", "secret", f"--from-literal=key={SECRET}")
        for name in (MINE, THEIRS):
            holder = pod(f"on-{name}", limits={"example.com/fuse": "1"})
            holder["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
            holder["spec"]["volumes"] = [{"name": "secret", "secret": {"secretName": "secret"}}]
            holder["spec"]["containers"][0]["volumeMounts"] = [
                {"name": "secret", "mountPath": "/s"}
            ]
            node.run_pod(holder)
            assert node.pod_exec(f"on-{name}", "cat /s/key") == SECRET
        yield deployment
        deployment.keep_logs()


def own_pod(deployment, service):
    [own] = [p for p in deployment.pods(f"bayplan-{service}") if p["spec"]["nodeName"] == MINE]
    return own


def inside(deployment, service, *command):
    name = own_pod(deployment, service)["metadata"]["name"]
    return deployment.kubectl("exec", name, "--", *command)


def holders(deployment):
    return {name: each["node"] for name, each in deployment.holders().items() if each["devices"]}


def test_both_nodes_reports_and_kubelets_reach_the_informer(deployment):
    wait_for(lambda: holders(deployment) == {f"on-{n}": n for n in (MINE, THEIRS)}, within=60)

    def sound():
        found = json.loads(deployment.bayplan("doctor", "-o", "json"))["findings"]
        said = [(f["level"], f["message"]) for f in found if f["check"] in ("confinement", "redis")]
        assert ("ok", "each node's services see only that node's pods") in said
        assert ("ok", "reports reach the informer") in said
        return all(f["level"] == "ok" for f in found if f["check"] in ("informer", "rbac"))

    wait_for(sound, within=60)


@pytest.mark.parametrize("service", NODE_SERVICES)
def test_its_tokens_reach_nothing_of_the_other_node_nor_redis(service, deployment):
    arguments = service, MINE, THEIRS, Addresses.of(THEIRS).node, NAMESPACE
    assert json.loads(inside(deployment, service, PYTHON, "-c", CHECKS, *arguments)) == {
        "own pods": 200,
        "other pods": [403] * 6,
        "their kubelet": [403] * 3,
        "the secret": [403] * 2,
        "their report": ["PERMISSION_DENIED"] * 2,
        # The sandbox enforces no NetworkPolicy, so this is Redis's own refusal.
        "redis": "-NOAUTH",
    }


@pytest.mark.parametrize("service", NODE_SERVICES)
def test_its_mounts_hold_no_secret_and_its_image_no_redis_client(service, deployment):
    spec = own_pod(deployment, service)["spec"]
    assert not re.search('secret(Name|KeyRef|Ref)?"', json.dumps(spec))
    paths = [each["mountPath"] for each in spec["containers"][0]["volumeMounts"]]
    folders = [path for path in paths if not re.match("/host/(dev|proc|sys)", path)]
    assert json.loads(inside(deployment, service, PYTHON, "-c", SEARCH, SECRET, *folders)) == {
        "secrets": [],
        "certificates": True,  # So the search does find what is there.
        "of kubelet's": ["device-plugins", "pod-resources"],
        "redis": False,
    }


def test_metrics_name_pods_only_for_the_scrapers_token(deployment):
    def scrape(token=""):
        url = f"http://{Addresses.of(THEIRS).node}:21704/metrics"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        code = f"import httpx2; print(httpx2.get({url!r}, headers={headers!r}).text)"
        return inside(deployment, "orm", PYTHON, "-c", code)

    template = "--output=go-template={{.data.token | base64decode}}"
    token = deployment.kubectl("get", "secret/bayplan-metrics-token", template)
    wait_for(lambda: f'pod="on-{THEIRS}"' in scrape(token))
    for other in ("", "nonsense", deployment.kubectl("create", "token", "bayplan-orm").strip()):
        assert "bayplan_resource_free" in (page := scrape(other))
        assert f"on-{THEIRS}" not in page
