"""The manifests and commands that the pages on deploying and security show, and their figures."""

import re
import subprocess
import sys
import tomllib

import pytest

from bayplan.hardware.inventory import load_inventory
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import SERVICES
from testkit.manifests import (
    DEPLOY,
    by_kind_and_name,
    helm,
    images_of,
    pod_specs,
    render,
)

DOCS = DEPLOY.parent / "docs"
DEPLOYING = (DOCS / "deploying.md").read_text() + (DOCS / "reference/deploying.md").read_text()


@pytest.fixture
def repository(deploy):
    """The examples, under the names in their first lines, beside a copy of deploy/."""
    for path, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", DEPLOYING, re.DOTALL):
        (deploy.parent / path).parent.mkdir(exist_ok=True)
        (deploy.parent / path).write_text(text)
    return deploy.parent


def test_the_example_overlay_has_its_own_images_and_inventory(repository):
    (repository / "mine/inventory.yaml").write_text("# mine")
    objects = render(repository / "mine")
    assert all(each.startswith("registry.example.com/you/") for each in images_of(objects).values())
    inventory = objects["ConfigMap", "bayplan-inventory"]
    assert inventory["data"] == {"inventory.yaml": "# mine"}
    assert inventory["metadata"]["namespace"] == "hardware"


def test_the_example_values_hold_a_valid_inventory(repository):
    objects = by_kind_and_name(helm("template", DEPLOY / "chart", "-f", repository / "values.yaml"))
    assert images_of(objects)["bayplan-orm"].startswith("registry.example.com/you/")
    file = repository / "inventory.yaml"
    file.write_text(objects["ConfigMap", "bayplan-inventory"]["data"]["inventory.yaml"])
    assert len(load_inventory(file).resources) == 1


def test_the_example_connects_to_the_example_redis(repository):
    objects = render(repository / "own-redis")
    [urls] = [each["data"] for (_, name), each in objects.items() if "bayplan-redis-" in name]
    assert urls["informer-url"] == "rediss://informer@redis.example.com:6380"


def test_the_documented_redis_rights_are_the_shipped_ones():
    spec = pod_specs(render(DEPLOY / "components/redis/server"))["bayplan-redis"]
    shipped = re.sub(r"#\$\(\w+\)", ">PASSWORD", " ".join(spec["containers"][0]["args"]))
    documented = re.findall(r"(?m)^ACL SETUSER (.*)", DEPLOYING)
    assert shipped == " ".join(f"--user {user}" for user in documented)


@pytest.mark.parametrize(("key", "status"), [("paths", 0), ("path", 2)])
def test_an_inventory_is_checked_with_no_cluster(key, status, tmp_path):
    [command] = re.findall(r"```sh\n(bayplan devices .*)\n```", DEPLOYING)
    text = (DEPLOY / "inventory/inventory.yaml").read_text()
    (tmp_path / "inventory.yaml").write_text(f"{text}  - {{name: a.com/b, {key}: [/dev/absent]}}\n")
    arguments = [sys.executable, "-m", "bayplan.cli", *command.split()[1:]]
    assert subprocess.run(arguments, cwd=tmp_path, capture_output=True).returncode == status


def test_the_table_of_resources_is_the_manifests():
    specs = pod_specs(render(DEPLOY / "overlays/full"))
    for service in SERVICES:
        resources = specs[f"bayplan-{service}"]["containers"][0]["resources"]
        row = "| {} | {requests[cpu]} | {requests[memory]} | {limits[memory]} |"
        assert row.format(service, **resources) in DEPLOYING


def test_every_component_is_described():
    names = {each.name for each in (DEPLOY / "components").iterdir()} - {"kubelet-dir"}
    assert {name for name in names if f"`{name}`" not in DEPLOYING} == set()


def test_the_edit_for_microk8s_and_k3s_turns_on_cdi_and_nri_and_loses_nothing(tmp_path):
    """Their files already have the CRI plugin's table, and one below it."""
    cri = '[plugins."io.containerd.grpc.v1.cri"'
    (file := tmp_path / "config.toml").write_text(
        f'version = 2\n{cri}]\n  sandbox_image = "theirs"\n  {cri}.cni]\n    bin_dir = "/theirs"'
    )
    [commands] = re.findall(r"```sh\n(sed .*?)```", DEPLOYING, re.DOTALL)
    run(["sh", "-ec", f"file={file}\n{commands}"])
    dump = run([toolchain.program("containerd"), f"--config={file}", "config", "dump"])
    plugins = tomllib.loads(dump)["plugins"]
    assert not plugins["io.containerd.nri.v1.nri"]["disable"]
    assert "enable_cdi = true" in dump
    assert dump.count("theirs") == 2
