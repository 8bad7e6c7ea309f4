"""What Pants puts in each PEX, and what it redoes after a change."""

import json
import re
import subprocess
import sys
import zipfile

import pytest

from bayplan.common.version import VERSION
from bayplan.sandbox.options import SERVICES
from testkit.manifests import DEPLOY, pod_specs, render

ROOT = DEPLOY.parent
# The first use installs Pants and fetches every wheel.
pytestmark = pytest.mark.timeout(900)


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def pants(*arguments):
    done = run("./pants", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def pexes():
    pants("package", "services::")
    return {name: zipfile.Path(ROOT / f"dist/bayplan-{name}.pex") for name in SERVICES}


@pytest.mark.parametrize("service", SERVICES)
def test_a_pex_holds_one_service_and_only_its_pinned_dependencies(service, pexes):
    packages = {each.name.replace("_", "-") for each in (pexes[service] / "bayplan").iterdir()}
    assert packages & {*SERVICES, "cli", "sandbox"} == {service}

    pins = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "requirements.txt").read_text()))
    wheels = json.loads((pexes[service] / "PEX-INFO").read_text())["distributions"]
    held = {w.split("-")[0].lower().replace("_", "-"): w.split("-")[1] for w in wheels}
    assert held.items() <= pins.items()
    assert not held.keys() & {"typer", "rich", "py-rattler", "pytest", "types-protobuf"}
    assert ("cryptography" in held) == (service == "informer")
    assert ("nvidia-ml-py" in held) == (service in ("device-plugin", "dra-driver"))


def test_a_change_to_one_service_rebuilds_and_retests_no_other():
    graph = {each["address"]: each["dependencies"] for each in json.loads(pants("peek", "::"))}
    for service in SERVICES:
        needed = {address for address in graph if address.startswith(f"services/{service}")}
        assert f"services/{service}:pex" in needed
        while further := {each for address in needed for each in graph[address]} - needed:
            needed |= further
        assert {re.split("[/:]", a)[1] for a in needed if a.startswith("services/")} == {service}


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("ARCH=riscv64", "ARCH is amd64 or arm64, not riscv64"),
        ("SERVICES=orm,informer", "no service orm,informer"),
        ("REGISTRY=https://registry.example.com", "without a scheme: registry.example.com"),
        ("TAG=1", "say where to"),
    ],
)
def test_a_bad_choice_is_named_before_anything_is_built(variable, message):
    done = run("env", "ENGINE=false", variable, "build-support/images", "push")
    assert done.returncode == 2
    assert message in done.stderr


def test_pushing_renames_the_pushed_images_however_the_file_was_edited(deploy):
    file = deploy / "images/kustomization.yaml"
    pinned = "- name: bayplan-orm\r\n  digest: sha256:00\r\n"
    kept = [line + "\r\n" for line in file.read_text().splitlines() if "-orm" not in line]
    file.write_text("".join(kept) + pinned)
    script = [sys.executable, "build-support/name_images.py", file]
    assert run(*script, "registry.example.com:5000/you", "1.10", "orm").returncode == 0
    specs = pod_specs(render(deploy / "overlays/full"))
    images = {name: spec["containers"][0]["image"] for name, spec in specs.items()}
    assert images["bayplan-orm"] == "registry.example.com:5000/you/bayplan-orm:1.10"
    assert images["bayplan-informer"] == f"localhost/bayplan-informer:{VERSION}"
