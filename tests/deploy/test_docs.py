"""The manifests that docs/deploying.md and docs/security.md show, and their figures."""

import re

import yaml

from bayplan.sandbox.options import SERVICES
from testkit.manifests import DEPLOY, pod_specs, render, write_overlay

DEPLOYING = (DEPLOY.parent / "docs/deploying.md").read_text()
SECURITY = (DEPLOY.parent / "docs/security.md").read_text()


def test_the_example_overlay_connects_to_the_example_redis(deploy):
    for path, text in re.findall(r"```yaml\n# deploy/(\S+)\n(.*?)```", DEPLOYING, re.DOTALL):
        (deploy / path).parent.mkdir()
        (deploy / path).write_text(text)
    components = ["redis-client", "my-redis"]
    objects = render(write_overlay(deploy, "x", resources=["overlays/mine"], components=components))
    assert pod_specs(objects).keys() == {
        f"bayplan-{name}" for name in ("device-plugin", "podresources", "jaeger")
    }
    [urls] = [each["data"] for (_, name), each in objects.items() if "bayplan-redis-" in name]
    assert urls["node-url"] == "rediss://node@redis.example.com:6380"


def test_the_example_patch_closes_redis(deploy):
    [patch] = re.findall(r"```yaml\n(.*?)```", SECURITY, re.DOTALL)
    overlay = write_overlay(deploy, "x", resources=["overlays/full"], **yaml.safe_load(patch))
    [rule] = render(overlay)["NetworkPolicy", "bayplan-redis"]["spec"]["ingress"]
    assert [[*source] for source in rule["from"]] == [["ipBlock"], ["podSelector"]]


def test_the_table_of_resources_is_the_manifests():
    specs = pod_specs(render(DEPLOY / "overlays/full"))
    for service in SERVICES:
        resources = specs[f"bayplan-{service}"]["containers"][0]["resources"]
        row = "| {} | {requests[cpu]} | {requests[memory]} | {limits[memory]} |"
        assert row.format(service, **resources) in DEPLOYING


def test_every_component_is_described():
    names = {each.name for each in (DEPLOY / "components").iterdir()} - {"kubelet-dir"}
    assert {name for name in names if f"`{name}`" not in DEPLOYING} == set()
