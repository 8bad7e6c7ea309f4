"""What was written against the released deploy/, or installed from it, carries over."""

import json
import re
import shutil

import pytest

from bayplan.sandbox.options import NAMESPACE
from testkit.manifests import images_of, pod_specs, render, write_overlay
from testkit.release import released_tree

COMPONENTS = ["redis-tls", "jaeger", "monitoring", "informer-hpa", "informer-nodes-proxy", "k0s"]


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(released_tree() / "deploy", tmp_path / "released")


@pytest.mark.parametrize("overlay", ["overlays/devices-only", "overlays/full", "services/orm"])
def test_a_forks_own_files_still_give_its_workloads_and_images(overlay, released, deploy):
    pointer = released / "images/kustomization.yaml"
    pointer.write_text(pointer.read_text().replace("localhost/", "example.com/"))
    for folder in ("images", "inventory", "overlays", "services"):
        shutil.copytree(released / folder, deploy / folder, dirs_exist_ok=True)
    before, after = render(released / overlay), render(deploy / overlay)
    assert {kind for kind, _ in before.keys() - after.keys()} <= {"ConfigMap"}  # By their hashes.
    in_full = {"redis:7.2": "docker.io/library/redis:7.2"}
    assert images_of(after) == {name: in_full.get(i, i) for name, i in images_of(before).items()}


def test_the_released_manuals_examples_still_render(deploy):
    manual = (released_tree() / "docs/deploying.md").read_text()
    for path, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", manual, re.DOTALL):
        (deploy.parent / path).parent.mkdir()
        (deploy.parent / path).write_text(text)
    assert "bayplan-jaeger" in images_of(render(deploy / "overlays/mine"))
    components = ["redis-client", "my-redis"]
    objects = render(write_overlay(deploy, "x", resources=["services/orm"], components=components))
    assert "rediss://node@redis.example.com:6380" in json.dumps([*objects.values()])


def test_a_patch_still_finds_each_workload_by_its_released_name(released, deploy):
    placed = {"template": {"spec": {"nodeSelector": {"pool": "a"}}}}
    workloads = [
        {key: each[key] for key in ("apiVersion", "kind")}
        | {"metadata": {"name": name, "namespace": NAMESPACE}, "spec": placed}
        for (kind, name), each in render(released / "overlays/full").items()
        if kind in ("DaemonSet", "Deployment", "Job")
    ]
    patches = [{"patch": json.dumps(each)} for each in workloads]
    objects = render(write_overlay(deploy, "x", resources=["overlays/full"], patches=patches))
    pools = [spec["nodeSelector"].get("pool") for spec in pod_specs(objects).values()]
    assert pools == ["a"] * len(workloads)


def test_applying_over_the_release_keeps_its_passwords_and_narrows_the_informer(
    released, deploy, own_api_server
):
    kubectl = own_api_server.kubectl
    old, new = (
        write_overlay(each, "x", resources=["overlays/full"], components=COMPONENTS)
        for each in (released, deploy)
    )
    kubectl("apply", "--kustomize", old)
    secret = ["--namespace", NAMESPACE, "secret", "bayplan-redis-node"]
    kubectl("patch", *secret, "--type=merge", '--patch={"data": {"password": "a2VwdA=="}}')
    assert "nodes/proxy" in kubectl("get", "clusterrole/bayplan-informer", "--output=json")

    kubectl("apply", "--kustomize", new)
    assert kubectl("get", *secret, "--output=jsonpath={.data.password}") == "a2VwdA=="
    assert "nodes/proxy" not in kubectl("get", "clusterrole/bayplan-informer", "--output=json")
