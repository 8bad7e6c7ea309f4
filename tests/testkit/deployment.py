"""bayplan as an operator runs it: the real images, applied to a sandbox from deploy/."""

import asyncio
import fcntl
import os
import shutil
import subprocess
from contextlib import contextmanager

import grpc
import pytest

from bayplan.api.informer.v1 import informer_pb2, informer_pb2_grpc
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import INFORMER_PORT, NAMESPACE, PATIENCE, SERVICES
from testkit.manifests import DEPLOY, copy_of_deploy, render
from testkit.processes import short_folder
from testkit.sandbox import require_sandbox, running_sandbox
from testkit.waiting import wait_for

ROOT = DEPLOY.parent
SOURCES = "examples/dra/simulated"
PYTHON_BASE = "localhost/python:debian"
# Debian's Redis stands in for the public image, which a sandbox cannot pull.
REDIS = "docker.io/library/redis:7.2"
DEBIAN_IMAGES = {PYTHON_BASE: ["python3.11", "libstdc++6"], REDIS: ["redis-server"]}


class ImageStore:
    """buildah's storage, in the cache rather than among the user's own images."""

    def __init__(self):
        self.folder = toolchain.cache_dir() / "images"
        self.folder.mkdir(parents=True, exist_ok=True)
        config = self.folder / "storage.conf"
        self.environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(config),
            "BUILDAH_ISOLATION": "chroot",
        }
        # Overlays cannot be stacked, and the cache may itself be in a container.
        stacked = "overlay" in run(["stat", "--file-system", "--format=%T", self.folder])
        config.write_text(
            f'[storage]\ndriver = "{"vfs" if stacked else "overlay"}"\n'
            f'graphroot = "{self.folder}/layers"\nrunroot = "{self.folder}/run"\n'
        )

    def run(self, *command, **variables):
        environment = self.environment | variables
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ids(self):
        listed = self.run("buildah", "images", "--format={{.Name}}:{{.Tag}} {{.ID}}")
        return dict(line.split() for line in listed.splitlines())

    def make_from_debian(self, name, packages):
        """Unless it was last made from the same packages."""
        record = self.folder / f"{name.rpartition('/')[2]}.packages"
        if name not in self.ids() or not record.exists() or record.read_text().split() != packages:
            self.run("build-support/debian-image", name, *packages)
            record.write_text(" ".join(packages))

    def archives(self, names):
        """Exports what has changed, and drops what no image needs any more."""
        ids = self.ids()
        wanted = {self.folder / f"{ids[name]}.tar": name for name in names}
        for archive, name in wanted.items():
            if not archive.exists():
                partial = self.folder / "partial.tar"
                partial.unlink(missing_ok=True)
                self.run("buildah", "push", name, f"docker-archive:{partial}:{name}")
                partial.rename(archive)
        for outdated in set(self.folder.glob("*.tar")) - set(wanted):
            outdated.unlink()
        self.run("buildah", "rmi", "--prune")
        return list(wanted)


def build_images():
    """Archives of Redis and of the five images, with the example source added to them."""
    require_sandbox()
    if missing := [name for name in ("buildah", "mmdebstrap") if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {' and '.join(missing)}")
    store = ImageStore()
    with (store.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store.run("buildah", "rm", "--all")  # A build that was killed leaves its containers.
        for name, packages in DEBIAN_IMAGES.items():
            store.make_from_debian(name, packages)
        choices = ["ENGINE=buildah", f"BASE={PYTHON_BASE}", "TAG=test", f"PACKAGES={SOURCES}"]
        store.run("make", "images", *choices)
        return store.archives([REDIS, *(f"localhost/bayplan-{name}:test" for name in SERVICES)])


class Deployment:
    """`deploy` is a copy of deploy/, to edit as an operator would."""

    def __init__(self, node, deploy):
        self.node = node
        self.deploy = deploy
        self.inventory = deploy / "inventory/inventory.yaml"
        images = [
            f"- {{name: bayplan-{name}, newName: localhost/bayplan-{name}, newTag: test}}\n"
            for name in SERVICES
        ]
        (deploy / "images/kustomization.yaml").write_text(
            f"kind: Component\nimages:\n{''.join(images)}"
        )

    def kubectl(self, *arguments):
        return self.node.kubectl("--namespace", NAMESPACE, *arguments)

    def install(self, folder):
        """Returns when every workload in it is ready."""
        self.node.kubectl("apply", "--kustomize", self.deploy / folder)
        for kind, name in render(self.deploy / folder):
            if kind in ("DaemonSet", "Deployment"):
                self.wait_rolled_out(kind, name)

    def remove(self, folder):
        self.node.kubectl("delete", "--ignore-not-found", "--kustomize", self.deploy / folder)
        wait_for(lambda: not self.pods(), within=60 * PATIENCE)

    def uninstall(self, folder):
        self.node.run([self.deploy / "uninstall", self.deploy / folder])

    def wait_rolled_out(self, kind, name, *, within=90):
        """Every pod is of the newest template and ready, and the old ones have gone."""

        def rolled_out():
            self.keep_logs()
            path = f"/apis/apps/v1/namespaces/{NAMESPACE}/{kind.lower()}s/{name}"
            workload, pods = self.node.cluster.read(path), self.pods(name)
            status, wanted = workload["status"], workload["spec"].get("replicas", 1)
            updated = status.get("updatedReplicas") or status.get("updatedNumberScheduled")
            assert status.get("observedGeneration") == workload["metadata"]["generation"], status
            assert updated == wanted == len(pods), (status, [pod["status"] for pod in pods])
            for pod in pods:
                containers = pod["status"].get("containerStatuses")
                assert containers, pod["status"]
                assert containers[0]["ready"], containers
            return True

        wait_for(rolled_out, within=within * PATIENCE)

    def pods(self, name=""):
        """Those of one workload, or all of bayplan's."""
        label = f"name={name}" if name else "part-of=bayplan"
        path = f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/{label}"
        return self.node.cluster.read(path)["items"]

    def keep_logs(self):
        """Kubelet deletes a pod's log with the pod; hard links keep it among the sandbox's."""
        for log in (self.node.home / "var-log/pods").glob(f"{NAMESPACE}_*/*/*.log"):
            kept = self.node.home / "logs" / f"{log.parents[1].name.split('_')[1]}.{log.name}"
            try:
                kept.hardlink_to(log)
            except (FileExistsError, FileNotFoundError):
                continue


class Watcher:
    """One unbroken stream from the informer's Service, with the shipped CA and account."""

    def __init__(self, deployment):
        self._deployment = deployment
        self.nodes = {}

    async def __aenter__(self):
        node, inside = self._deployment.node, f"/api/v1/namespaces/{NAMESPACE}"
        address = node.cluster.read(f"{inside}/services/bayplan-informer")["spec"]["clusterIP"]
        authority = node.cluster.read(f"{inside}/configmaps/bayplan-ca")["data"]["ca.crt"]
        token = self._deployment.kubectl(
            "create", "token", "bayplan-cli", "--audience=bayplan-informer"
        )
        self._channel = grpc.aio.secure_channel(
            f"127.0.0.1:{node.forward(INFORMER_PORT, address)}",
            grpc.ssl_channel_credentials(authority.encode()),
            [("grpc.ssl_target_name_override", f"bayplan-informer.{NAMESPACE}.svc")],
        )
        stream = informer_pb2_grpc.InformerServiceStub(self._channel).WatchNodes(
            informer_pb2.WatchNodesRequest(),
            metadata=[("authorization", f"Bearer {token.strip()}")],
            wait_for_ready=True,
        )
        self._following = asyncio.create_task(self._follow(stream))
        return self

    async def __aexit__(self, *_):
        self._following.cancel()
        await self._channel.close()

    async def _follow(self, stream):
        async for event in stream:
            self.nodes[event.node.name] = event.node

    def pods(self, node):
        if self._following.done():
            raise RuntimeError("the stream ended") from self._following.exception()
        return {each.name for each in self.nodes.get(node, informer_pb2.NodeState()).pods}


@contextmanager
def deploying(**options):
    """A sandbox that has the images, and nothing of bayplan running."""
    archives = build_images()
    # Kubelet otherwise takes a minute to bring a changed ConfigMap or Secret into a pod.
    prompt = {"syncFrequency": "3s"}
    with (
        short_folder() as folder,
        running_sandbox(
            services=[], cluster_network=True, kubelet_config=prompt, **options
        ) as node,
    ):
        for archive in archives:
            node.import_image(archive)
        yield Deployment(node, copy_of_deploy(folder))


if __name__ == "__main__":
    build_images()
    print(ImageStore().run("buildah", "images"))
