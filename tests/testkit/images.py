"""The real images, built with buildah on bases made from Debian's packages."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import SERVICES
from testkit.manifests import DEPLOY, images_of, render
from testkit.sandbox import require_sandbox

ROOT = DEPLOY.parent
SOURCES = "examples/dra/simulated"
PYTHON_BASE = "localhost/python:debian"
# Debian's Redis stands in for the public image, which a sandbox cannot pull.
REDIS = "docker.io/library/redis:7.2"
DEBIAN_IMAGES = {PYTHON_BASE: ["python3.11", "libstdc++6"], REDIS: ["redis-server"]}
KEPT_IMAGES, KEPT_ARCHIVES = 200, 3


class ImageStore:
    """buildah's storage, in the cache rather than among the user's own images."""

    def __init__(self):
        self.folder = toolchain.cache_dir() / "images"
        self.folder.mkdir(parents=True, exist_ok=True)
        config = self.folder / "storage.conf"
        self.environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(config),
            "BUILDAH_ISOLATION": "chroot",
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }
        # Overlays cannot be stacked, and the cache may itself be in a container.
        stacked = "overlay" in run(["stat", "--file-system", "--format=%T", self.folder])
        config.write_text(
            f'[storage]\ndriver = "{"vfs" if stacked else "overlay"}"\n'
            f'graphroot = "{self.folder}/layers"\nrunroot = "{self.folder}/run"\n'
        )

    def fetch_programs(self):
        """A buildah that is not installed has no policy in /etc, and looks for one in its home."""
        policy = self.folder / ".config/containers/policy.json"
        for folder in (policy.parent, self.folder / "bin"):
            folder.mkdir(parents=True, exist_ok=True)
        policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        for name in ("buildah", "mmdebstrap"):
            home, program = shlex.quote(str(self.folder)), shlex.quote(str(toolchain.program(name)))
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nHOME={home} exec {program} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)
        _name_libraries_in(toolchain.program("buildah").with_suffix(".real"))

    def run(self, *command, **variables):
        environment = self.environment | variables
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ids(self):
        listed = self.run("buildah", "images", "--format={{.Name}}:{{.Tag}} {{.ID}}")
        return dict(line.split() for line in listed.splitlines())

    def make_from_debian(self, name, packages, **variables):
        """Unless it was last made from the same packages."""
        record = self.folder / f"{name.rpartition('/')[2]}.packages"
        if name not in self.ids() or not record.exists() or record.read_text().split() != packages:
            self.run("build-support/debian-image", name, *packages, **variables)
            record.write_text(" ".join(packages))

    def export(self, names):
        """One archive of these images, in which a layer that they share stands once."""
        ids = self.ids()
        digest = hashlib.sha256(" ".join(ids[name] for name in names).encode()).hexdigest()
        archive = self.folder / f"{digest}.tar"
        if not archive.exists():
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                for name in names:
                    target = f"oci:{scratch}/layout:{name}"
                    self.run("buildah", "push", "--disable-compression", name, target)
                run(["tar", "-C", f"{scratch}/layout", "-cf", f"{scratch}/all.tar", "."])
                os.rename(f"{scratch}/all.tar", archive)
        archive.touch()
        for outdated in sorted(self.folder.glob("*.tar"), key=os.path.getmtime)[:-KEPT_ARCHIVES]:
            outdated.unlink()
        return archive


def _name_libraries_in(buildah):
    """For each RUN it starts itself again with no environment, and so without LD_LIBRARY_PATH."""
    if buildah.exists():  # Only one that was unpacked beside its libraries has this name.
        libraries = ":".join(map(str, buildah.parents[1].glob("lib/*-linux-gnu")))
        patchelf = toolchain.program("patchelf")
        if run([patchelf, "--print-rpath", buildah]).strip() != libraries:
            # Unlike a RUNPATH, an RPATH also holds for the libraries' own libraries.
            run([patchelf, "--force-rpath", "--set-rpath", libraries, buildah])


@contextmanager
def image_store():
    """The store, for this process alone."""
    require_sandbox()
    store = ImageStore()
    with (store.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store.fetch_programs()
        store.run("buildah", "rm", "--all")  # A build that was killed leaves its containers.
        # Unnamed images are the build's cache, so they go only once there are many.
        if len(store.run("buildah", "images", "--all", "--quiet").split()) > KEPT_IMAGES:
            store.run("buildah", "rmi", "--prune")
        for name, packages in DEBIAN_IMAGES.items():
            store.make_from_debian(name, packages)
        yield store


def build_images():
    """An archive of Redis and of the five images, with the example source added to them."""
    with image_store() as store:
        choices = ["ENGINE=buildah", f"BASE={PYTHON_BASE}", "TAG=test", f"PACKAGES={SOURCES}"]
        store.run("make", "images", *choices)
        return store.export([REDIS, *(f"localhost/bayplan-{name}:test" for name in SERVICES)])


def build_jaeger():
    """An archive of the sandbox's Jaeger 2, under the name of the public image."""
    [name] = images_of(render(DEPLOY / "components/jaeger/server")).values()
    program = toolchain.program("jaeger")
    with image_store() as store:
        container = store.run("buildah", "from", "scratch").strip()
        store.run("buildah", "copy", container, program, "/jaeger")
        store.run("buildah", "config", '--entrypoint=["/jaeger"]', container)
        store.run("buildah", "commit", "--rm", "--timestamp=0", container, name)
        return store.export([name])
