"""A made-up cgroup v2 tree, in which a test starts and stops containers as a runtime would."""

import secrets
import shutil


class FakeCgroups:
    def __init__(self, sysroot):
        self.root = sysroot / "sys/fs/cgroup"
        (self.root / "kubepods").mkdir(parents=True, exist_ok=True)
        (self.root / "cgroup.controllers").touch()

    def start(self, pod_uid):
        """Returns the new container's id. A pod's first comes after its sandbox."""
        pod = self.root / f"kubepods/pod{pod_uid}"
        for _ in range(1 if pod.exists() else 2):
            (pod / (container_id := secrets.token_hex(32))).mkdir(parents=True)
        return container_id

    def restart(self, container_id):
        [folder] = self.root.glob(f"kubepods/*/{container_id}")
        self.stop(container_id)
        return self.start(folder.parent.name.removeprefix("pod"))

    def stop(self, container_id):
        for folder in self.root.glob(f"kubepods/*/{container_id}"):
            shutil.rmtree(folder)

    def remove_pod(self, pod_uid):
        shutil.rmtree(self.root / f"kubepods/pod{pod_uid}", ignore_errors=True)
