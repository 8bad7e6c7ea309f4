"""This checkout's manifests, applied over the release's on a real API server."""

import json
import shutil

import pytest

from bayplan.sandbox.options import NAMESPACE, SERVICES
from testkit.manifests import write_overlay
from testkit.release import released_tree

OWN_REDIS = {
    "name": "bayplan-redis",
    "namespace": NAMESPACE,
    "behavior": "merge",
    "literals": ["node-url=redis://node@example.com", "informer-url=redis://informer@example.com"],
}


@pytest.mark.parametrize("redis", ["redis", "redis-client"])
def test_the_credentials_stay_and_the_nodes_lose_theirs(redis, deploy, tmp_path, own_api_server):
    namespace = f"over-{redis}"
    released = shutil.copytree(released_tree() / "deploy", tmp_path / "released")
    for each in (released, deploy):
        (each / "components/urls").mkdir()
        urls = {"kind": "Component", "configMapGenerator": [OWN_REDIS]}
        (each / "components/urls/kustomization.yaml").write_text(json.dumps(urls))
    old, new = (
        write_overlay(
            each,
            "x",
            resources=["base/common", *(f"base/{name}" for name in SERVICES)],
            components=[redis, "urls"] if redis == "redis-client" else [redis],
            namespace=namespace,
        )
        for each in (released, deploy)
    )

    def kubectl(*arguments):
        return own_api_server.kubectl(f"--namespace={namespace}", *arguments)

    def nodes_pods():
        return kubectl("get", "daemonsets", "--output=jsonpath={.items[*].spec.template}")

    def reads_every_pod(service):
        role = json.loads(kubectl("get", f"clusterrole/bayplan-{service}", "--output=json"))
        return any(
            "pods" in each["resources"] and "list" in each["verbs"] for each in role["rules"]
        )

    kubectl("apply", "--kustomize", old)
    secret = "secret/bayplan-informer-tls"
    kubectl("patch", secret, "--type=merge", '--patch={"data": {"tls.key": "a2VwdA=="}}')
    assert "bayplan-redis-node" in nodes_pods()
    assert all(map(reads_every_pod, SERVICES))

    kubectl("apply", "--kustomize", new)
    assert "a2VwdA==" in kubectl("get", secret, "--output=json")
    assert "redis" not in nodes_pods().lower().replace(namespace, "")
    assert list(filter(reads_every_pod, SERVICES)) == ["informer"]
    assert "serviceaccounts/token" not in kubectl("get", "role/bayplan-informer", "--output=json")
