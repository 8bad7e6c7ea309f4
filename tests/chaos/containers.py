"""What the containers really have, read from the runtime's bundles, /proc and cgroups."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from bayplan.sandbox.cgroups import ROOT as CGROUPS
from bayplan.sandbox.errors import SandboxError
from chaos import cards
from chaos.stage import CPU_KINDS
from chaos.sticks import LOCAL_MAJOR

BUNDLES = "run/containerd/io.containerd.runtime.v2.task/k8s.io"
CREATED = "run/containerd/io.containerd.grpc.v1.cri/containers"
"""The runtime makes a folder here as it creates a container, and looks up its devices."""
CRIO_BUNDLES = "run/containers/storage/*-containers/*/userdata"
CHECKPOINT = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
RESERVED_CPU = 0


@dataclass(frozen=True)
class Container:
    id: str
    node: str
    pod: str
    pod_uid: str
    created: float
    process: Path
    """Its folder in the node's /proc."""
    cpus: frozenset
    minors: frozenset
    """The numbers of the sticks that it has a device node for, and is allowed to open."""
    throttled: bool = field(compare=False)
    cards: frozenset
    """The numbers of the cards that it has a device node for."""
    wired: bool
    """Whether its pod has a moved interface, up and with its address."""

    def __str__(self):
        return (
            f"{self.pod} runs container {self.id[:12]}, created at second {self.created % 60:.2f}, "
            f"with CPUs {sorted(self.cpus)} and numbers {sorted(self.minors)}"
        )

    @property
    def kind(self):
        return self.pod.partition("-")[0]

    @property
    def exclusive(self):
        """The shared pool always has the reserved CPU, and an exclusive set never does."""
        alone = self.kind in CPU_KINDS and RESERVED_CPU not in self.cpus
        return self.cpus if alone else frozenset()


def running_containers(*nodes):
    """Those that ran, unchanged, through two readings: so they all ran at one moment."""
    return _read_all(nodes) & _read_all(nodes)


def _read_all(nodes):
    found = set()
    for node in nodes:
        with suppress(SandboxError, OSError):  # The node is down.
            root = node.path("/")
            for bundle in [*(root / BUNDLES).glob("*"), *root.glob(CRIO_BUNDLES)]:
                with suppress(OSError, ValueError):  # It is starting or ending.
                    found.add(_read(node.name, root, bundle))
    return found - {None}


def allocated_by_kubelet(container):
    """The names of the device plugin's sticks that kubelet has given to the container's pod."""
    with suppress(OSError, ValueError):  # The node is down, or has no such pod yet.
        data = json.loads((container.process.parents[1] / CHECKPOINT).read_text())["Data"]
        for entry in data["PodDeviceEntries"] or ():
            if entry["PodUID"] == container.pod_uid:
                return {Path(each).name for ids in entry["DeviceIDs"].values() for each in ids}
    return set()


def cgroup_of(process, controller):
    groups = dict(line.split(":", 2)[1:] for line in (process / "cgroup").read_text().splitlines())
    named = next((names for names in groups if controller in names.split(",")), "")
    return CGROUPS / named / groups[named][1:]


@lru_cache(maxsize=1024)
def _annotations(bundle):
    return json.loads((bundle / "config.json").read_text())["annotations"]


def _described(root, bundle):
    """The container's id, pod, pod's UID, file with its process id, and time of creation.

    None for a pod's sandbox.
    """
    known = _annotations(bundle)
    if kind := known.get("io.kubernetes.cri-o.ContainerType"):
        id_, created, pid_file = bundle.parent.name, bundle / "config.json", "pidfile"
        pod = known["io.kubernetes.pod.name"], known["io.kubernetes.pod.uid"]
    else:
        kind = known["io.kubernetes.cri.container-type"]
        id_, created, pid_file = bundle.name, root / CREATED / bundle.name, "init.pid"
        pod = known["io.kubernetes.cri.sandbox-name"], known["io.kubernetes.cri.sandbox-uid"]
    return (id_, *pod, bundle / pid_file, created.stat().st_mtime) if kind == "container" else None


def _read(node, root, bundle):
    if not (described := _described(root, bundle)):
        return None
    id_, pod, pod_uid, pid_file, created = described
    process = root / "proc" / pid_file.read_text().strip()
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    if status["Name"] != "sh" or id_ not in (process / "cgroup").read_text():
        return None
    mask = int(status["Cpus_allowed"].replace(",", ""), 16)
    files = [*(process / "root/dev").glob("*"), *(process / "root/dev/chaos").rglob("*")]
    numbers = {file.lstat().st_rdev for file in files}
    minors = {os.minor(number) for number in numbers if os.major(number) == LOCAL_MAJOR}
    cpu = cgroup_of(process, "cpu")
    if (CGROUPS / "devices").exists():
        rules = (cgroup_of(process, "devices") / "devices.list").read_text()
        minors = {minor for minor in minors if f"c {LOCAL_MAJOR}:{minor} rw" in rules}
        throttled = int((cpu / "cpu.cfs_quota_us").read_text()) > 0
    else:  # On cgroup v2 the device rules are a BPF program, which cannot be read back.
        throttled = not (cpu / "cpu.max").read_text().startswith("max")
    wired = "\nnet1\t" in (process / "net/route").read_text()
    (process / "root/dev/null").stat()  # It was still alive, so the listing above was whole.
    return Container(
        id=id_,
        node=node,
        pod=pod,
        pod_uid=pod_uid,
        created=created,
        process=process,
        cpus=frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1),
        minors=frozenset(minors),
        throttled=throttled,
        cards=frozenset(os.minor(each) for each in numbers if os.major(each) == cards.MAJOR),
        wired=wired,
    )
