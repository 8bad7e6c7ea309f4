"""`make release` to a registry on loopback, and what it made put to use."""

import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx
import pytest

from bayplan.common.version import VERSION
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import DEMO, NAMESPACE, SERVICES
from testkit.deployment import deploying
from testkit.images import DEBIAN_IMAGES, PYTHON_BASE, ROOT, ImageStore, image_store
from testkit.manifests import by_kind_and_name, images_of
from testkit.processes import accepts, free_port, running
from testkit.sandbox import pod
from testkit.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
OUT = ROOT / "dist/release"
TAG = "1.10"
KINDS = ["application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"]
EMULATED = """\
#!/bin/sh
exec /qemu -0 /opt/bayplan/bin/python /usr/bin/python3.11 "$@"
"""


@dataclass
class Registry:
    host: str
    command: list
    variables: dict
    """What buildah needs in order to use it without TLS."""

    def manifest(self, name, reference):
        url = f"http://{self.host}/v2/you/{name}/manifests/{reference}"
        reply = httpx.get(url, headers={"Accept": ", ".join(KINDS)}, trust_env=False)
        return reply.raise_for_status().json()


@pytest.fixture(scope="module")
def registry():
    """Holds a release. Its folder is in the cache, which a sandbox can see."""
    port, folder = free_port(), toolchain.cache_dir() / "test-registry"
    host = f"127.0.0.1:{port}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    storage = {"filesystem": {"rootdirectory": f"{folder}/storage"}}
    (folder / "config.yml").write_text(
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": host}})
    )
    (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n')
    command = [toolchain.program("docker-registry"), "serve", folder / "config.yml"]
    # Not every command of buildah's reads $CONTAINERS_REGISTRIES_CONF.
    store = ImageStore()
    configured = f'{store.folder}/bin/buildah --registries-conf={folder}/registries.conf "$@"'
    (folder / "buildah").write_text(f"#!/bin/sh\nexec {configured}\n")
    (folder / "buildah").chmod(0o755)
    variables = {"PATH": f"{folder}:{store.environment['PATH']}"}
    with running(command, log=folder / "log"):
        wait_for(lambda: accepts(port))
        with image_store() as store:
            store.environment |= variables
            arm64, base = f"{PYTHON_BASE}-arm64", f"{host}/python:debian"
            store.make_from_debian(arm64, DEBIAN_IMAGES[PYTHON_BASE], ARCH="arm64")
            bases = [f"containers-storage:{name}" for name in (PYTHON_BASE, arm64)]
            store.run("buildah", "manifest", "create", f"localhost/bases:{port}", *bases)
            push = [
                "manifest",
                "push",
                "--all",
                "--rm",
                f"localhost/bases:{port}",
                f"docker://{base}",
            ]
            store.run("buildah", *push)
            before = run(["git", "-C", ROOT, "status", "--porcelain"])
            choices = ["ENGINE=buildah", f"BASE={base}", f"TAG={TAG}", "HELM_FLAGS=--plain-http"]
            store.run("make", "release", f"REGISTRY={host}/you", *choices)
            assert run(["git", "-C", ROOT, "status", "--porcelain"]) == before
        yield Registry(host, command, variables)
    with image_store() as store:
        store.run("buildah", "rmi", *(name for name in store.ids() if name.startswith(host)))
    shutil.rmtree(folder)


def test_one_tag_holds_both_architectures_and_each_image_adds_one_small_layer(registry):
    layers = {"amd64": [], "arm64": []}
    for service in SERVICES:
        listed = registry.manifest(f"bayplan-{service}", TAG)["manifests"]
        assert sorted(each["platform"]["architecture"] for each in listed) == [*layers]
        for each in listed:
            image = registry.manifest(f"bayplan-{service}", each["digest"])
            layers[each["platform"]["architecture"]].append(image["layers"])
    for images in layers.values():
        [(_, common)] = {tuple((e["digest"], e["size"]) for e in each[:-1]) for each in images}
        assert all(each[-1]["size"] < common[1] / 2 for each in images)


def test_the_manifest_the_wheel_and_the_sboms(registry):
    images = images_of(by_kind_and_name((OUT / "bayplan.yaml").read_text()))
    for service in SERVICES:
        assert images[f"bayplan-{service}"] == f"{registry.host}/you/bayplan-{service}:{TAG}"
        sbom = json.loads((OUT / f"bayplan-{service}.cdx.json").read_text())
        names = {each["name"] for each in sbom["components"]}
        assert "grpcio" in names
        assert ("cryptography" in names) == (service == "informer")
    with zipfile.ZipFile(OUT / f"bayplan-{VERSION}-py3-none-any.whl") as wheel:
        assert "bayplan/cli/main.py" in wheel.namelist()


def under_emulation(registry):
    """An archive of the arm64 images, whose Python goes through QEMU. The host needs no binfmt."""
    names = [f"localhost/bayplan-{service}:emulated" for service in SERVICES]
    with image_store() as store:
        store.environment |= registry.variables
        for service, name in zip(SERVICES, names, strict=True):
            image = f"{registry.host}/you/bayplan-{service}:{TAG}"
            container = store.run("buildah", "from", "--platform=linux/arm64", image).strip()
            root = Path(store.run("buildah", "mount", container).strip())
            for path in ("bin/sh", "opt/bayplan/bin/python"):
                (root / path).unlink()
            shutil.copy(toolchain.program("qemu-aarch64-static"), root / "qemu")
            shutil.copy(toolchain.program("busybox"), root / "bin/sh")
            (root / "opt/bayplan/bin/python").write_text(EMULATED)
            (root / "opt/bayplan/bin/python").chmod(0o755)
            store.run("buildah", "config", "--arch=amd64", container)
            store.run("buildah", "commit", "--rm", container, name)
        return store.export(names)


@pytest.fixture(scope="module")
def deployment(registry):
    with deploying(more_images=[under_emulation(registry)], logs="release") as deployment:
        deployment.inventory.write_text((DEMO / "inventory.yaml").read_text())
        yield deployment
        deployment.keep_logs()


def test_a_node_pulls_the_chart_and_its_images_from_the_registry(registry, deployment):
    node = deployment.node
    node.spawn("registry", registry.command)
    wait_for(lambda: node.fetch(int(registry.host.rpartition(":")[2]), "/v2/"))
    chart = [f"oci://{registry.host}/you/charts/bayplan", f"--version={VERSION}", "--plain-http"]
    options = [f"--namespace={NAMESPACE}", "--create-namespace", "--wait"]
    options += [f"--set-file=inventory={deployment.inventory}"]
    node.run([toolchain.program("helm"), "install", "bayplan", *chart, *options])
    assert "Successfully pulled image" in deployment.kubectl("get", "events")

    node.run_pod(pod("holder", limits={"example.com/fuse": "1"}))
    assert node.pod_exec("holder", "stat -c %t:%T /dev/fuse") == "a:e5"
    node.delete_pods("holder")
    deployment.helm("uninstall", "bayplan")
    deployment.wait_gone()


def test_the_arm64_services_run_the_demo_under_qemu(deployment):
    deployment.point_at("localhost", "emulated")
    deployment.install("overlays/full", within=300)
    deployment.run_the_demo()
    machine = ["/opt/bayplan/bin/python", "-c", "import os; print(os.uname().machine)"]
    assert deployment.kubectl("exec", "daemonset/bayplan-orm", "--", *machine) == "aarch64\n"
