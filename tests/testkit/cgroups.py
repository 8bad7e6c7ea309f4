"""A made-up cgroup v2 tree, in which a test starts and stops containers as a runtime would."""

import secrets
import shutil


class FakeCgroups:
    def __init__(self, sysroot):
        self.root = sysroot / "sys/fs/cgroup"
        (self.root / "kubepods").mkdir(parents=True, exist_ok=True)
        (self.root / "cgroup.controllers").touch()

    def start(self, pod_uid):
        """Returns the new container's id."""
        container_id = secrets.token_hex(32)
        (self.root / f"kubepods/pod{pod_uid}/{container_id}").mkdir(parents=True)
        return container_id

    def stop(self, container_id):
        for folder in self.root.glob(f"kubepods/*/{container_id}"):
            shutil.rmtree(folder)

    def remove_pod(self, pod_uid):
        shutil.rmtree(self.root / f"kubepods/pod{pod_uid}", ignore_errors=True)
