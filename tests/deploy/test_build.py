"""What goes into each image and each PEX, and what Pants redoes after a change."""

import json
import platform
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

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
def staged(tmp_path_factory):
    """The images' build contexts."""
    folder = tmp_path_factory.mktemp("staged")
    done = run("build-support/stage", folder, platform.machine(), *SERVICES)
    assert done.returncode == 0, done.stderr
    return folder


def distributions(folder):
    names = (each.stem.split("-") for each in folder.glob("packages/*.dist-info"))
    return {name.lower().replace("_", "-"): version for name, version in names}


def pins():
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "requirements.txt").read_text()))


@pytest.mark.parametrize("service", SERVICES)
def test_an_image_holds_one_service_and_only_its_pinned_dependencies(service, staged):
    packages = {
        each.name.replace("_", "-") for each in staged.glob(f"{service}/packages/bayplan/*")
    }
    assert packages & {*SERVICES, "cli", "sandbox"} == {service}

    common, own = distributions(staged / "common"), distributions(staged / service)
    assert "grpcio" in common
    assert not common.keys() & own.keys()
    held = common | own
    assert held.items() <= pins().items()
    assert not held.keys() & {"typer", "rich", "py-rattler", "pytest", "types-protobuf"}
    assert ("cryptography" in held) == (service == "informer")
    assert ("nvidia-ml-py" in held) == (service in ("device-plugin", "dra-driver"))


def test_the_shared_layer_has_nothing_that_only_the_command_or_the_sandbox_needs(staged):
    sources = "".join(file.read_text() for file in staged.glob("*/packages/bayplan/**/*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (\w+)", sources))
    providers = packages_distributions()
    used = {d.lower().replace("_", "-") for name in imported for d in providers.get(name, [])}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    direct = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    assert direct & distributions(staged / "common").keys() - used == set()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the images' wheels are for 3.11")
@pytest.mark.parametrize("service", SERVICES)
def test_an_image_has_whatever_its_service_imports(service, staged):
    root = staged / service / "packages"
    files = root.glob(f"bayplan/{service.replace('-', '_')}/**/*.py")
    modules = [".".join(file.relative_to(root).with_suffix("").parts) for file in files]
    program = "import " + ", ".join(name.removesuffix(".__init__") for name in modules)
    # -S leaves out this environment's own packages.
    path = f"PYTHONPATH={root}:{staged}/common/packages"
    done = run("env", path, sys.executable, "-S", "-c", f"{program}, bayplan.dra.uninstall")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def pexes():
    pants("package", "services::")
    return {name: zipfile.Path(ROOT / f"dist/bayplan-{name}.pex") for name in SERVICES}


@pytest.mark.slow
@pytest.mark.parametrize("service", SERVICES)
def test_a_pex_holds_one_service_and_only_its_pinned_dependencies(service, pexes):
    packages = {each.name.replace("_", "-") for each in (pexes[service] / "bayplan").iterdir()}
    assert packages & {*SERVICES, "cli", "sandbox"} == {service}

    wheels = json.loads((pexes[service] / "PEX-INFO").read_text())["distributions"]
    held = {w.split("-")[0].lower().replace("_", "-"): w.split("-")[1] for w in wheels}
    assert held.items() <= pins().items()
    assert not held.keys() & {"typer", "rich", "py-rattler", "pytest", "types-protobuf"}
    assert ("cryptography" in held) == (service == "informer")
    assert ("nvidia-ml-py" in held) == (service in ("device-plugin", "dra-driver"))


@pytest.mark.slow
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


def test_docker_is_asked_for_plain_images_that_a_release_can_list(tmp_path):
    (docker := tmp_path / "docker").write_text(
        f'#!/bin/sh\necho "$1 $BUILDX_NO_DEFAULT_ATTESTATIONS" >>{tmp_path}/calls\n'
    )
    docker.chmod(0o755)
    done = run("env", f"ENGINE={docker}", "SERVICES=orm", "build-support/images", "build")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "calls").read_text().splitlines() == ["build 1", "build 1"]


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
    assert images["bayplan-informer"] == f"bayplan-informer:{VERSION}"
