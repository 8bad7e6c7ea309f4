"""deploy/ as a base of an overlay in someone else's repository, and under Flux or Argo CD."""

import json
import os

import pytest

from bayplan.common.version import VERSION
from bayplan.sandbox.errors import run
from testkit.manifests import DEPLOY, by_kind_and_name, images_of, render

JOBS = ["bayplan-informer-certificate", "bayplan-redis-credentials"]


@pytest.fixture
def overlay(tmp_path):
    def overlay(*, components=(), **fields):
        deploy = os.path.relpath(DEPLOY, tmp_path)
        fields["resources"] = [f"{deploy}/overlays/full"]
        fields["components"] = [f"{deploy}/components/{name}" for name in components]
        (tmp_path / "kustomization.yaml").write_text(json.dumps(fields))
        return tmp_path

    return overlay


def test_an_image_is_found_by_its_short_name(overlay, api_server):
    images = [
        {"name": "bayplan-informer", "newName": "example.com/informer", "newTag": "1.10"},
        {"name": "bayplan-orm", "newName": "example.com/orm", "digest": "sha256:00"},
        {"name": "docker.io/library/redis", "newName": "example.com/redis"},
    ]
    folder = overlay(images=images)
    for objects in (render(folder), by_kind_and_name(api_server.kubectl("kustomize", folder))):
        assert images_of(objects) == {
            **dict.fromkeys(["bayplan-informer", *JOBS], "example.com/informer:1.10"),
            "bayplan-orm": "example.com/orm@sha256:00",
            "bayplan-redis": "example.com/redis:7.2",
            **{
                f"bayplan-{name}": f"bayplan-{name}:{VERSION}"
                for name in ("device-plugin", "dra-driver", "podresources")
            },
        }


def test_an_overlay_may_name_it_by_a_git_url(overlay, deploy):
    git = ["git", "-C", deploy.parent, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=All"]):
        run([*git, *command])
    folder = overlay(namespace="hardware", images=[{"name": "bayplan-orm", "newName": "a.com/orm"}])
    by_path, file = render(folder), folder / "kustomization.yaml"
    url = f"file://{deploy.parent}//deploy/overlays/full?ref=main"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"resources": [url]}))
    assert render(folder) == by_path


def test_another_namespace_leaves_nothing_in_the_usual_one(overlay):
    components = ["jaeger", "informer-hpa", "openshift"]
    objects = render(overlay(namespace="hardware", components=components))
    assert [key for key, each in objects.items() if "bayplan-system" in json.dumps(each)] == []


def test_an_inventory_of_ones_own_keeps_its_name(overlay, tmp_path):
    (tmp_path / "inventory.yaml").write_text("# mine\n")
    own = {"name": "bayplan-inventory", "behavior": "replace", "files": ["inventory.yaml"]}
    objects = render(overlay(configMapGenerator=[own | {"namespace": "bayplan-system"}]))
    assert objects["ConfigMap", "bayplan-inventory"]["data"] == {"inventory.yaml": "# mine\n"}


def test_a_job_is_renamed_whenever_it_would_have_to_change(overlay):
    selector = [{"op": "add", "path": "/spec/template/spec/nodeSelector/pool", "value": "a"}]
    changes = [
        {},
        {"images": [{"name": "bayplan-informer", "newTag": "2"}]},
        {
            "patches": [
                {"target": {"name": "|".join(JOBS), "kind": "Job"}, "patch": json.dumps(selector)}
            ]
        },
    ]
    rendered = [render(overlay(**change)) for change in changes]
    assert render(overlay()) == rendered[0]
    for job in JOBS:
        assert len({each["Job", job]["metadata"]["name"] for each in rendered}) == len(changes)


@pytest.mark.parametrize(
    "way",
    [["--server-side", "--force-conflicts"], pytest.param([], marks=pytest.mark.slow)],
    ids=["server", "client"],
)
def test_applying_again_changes_nothing_and_blanks_no_secret(way, overlay, own_api_server):
    namespace = f"again-{len(way)}"
    folder, kubectl = overlay(namespace=namespace), own_api_server.kubectl

    def versions():
        listed = json.loads(kubectl("get", "--kustomize", folder, "-o", "json"))["items"]
        assert not any("ttlSecondsAfterFinished" in each.get("spec", {}) for each in listed)
        return [each["metadata"]["resourceVersion"] for each in listed]

    kubectl("apply", *way, "--kustomize", folder)
    secret = ["--namespace", namespace, "secret", "bayplan-redis-informer"]
    kubectl("patch", *secret, "--type=merge", '--patch={"data": {"password": "a2VwdA=="}}')
    before = versions()
    kubectl("apply", *way, "--kustomize", folder)
    assert versions() == before

    upgraded = overlay(namespace=namespace, images=[{"name": "bayplan-informer", "newTag": "2"}])
    kubectl("apply", *way, "--kustomize", upgraded)
    assert kubectl("get", *secret, "--output=jsonpath={.data.password}") == "a2VwdA=="
