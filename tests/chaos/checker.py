"""What the containers really have, read from the runtime's bundles, /proc and cgroups.

Nothing here asks bayplan, except `differing_views`, which holds its answers against the rest.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import SERVICES
from bayplan.sandbox.services import http_port
from chaos.stage import CLAIMED, DEVICES, LOCAL_MAJOR, PLUGGED, PODS

BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
RESERVED_CPU = 0


@dataclass(frozen=True)
class Container:
    id: str
    pod: str
    cpus: frozenset
    devices: frozenset

    @property
    def kind(self):
        return self.pod.partition("-")[0]

    @property
    def exclusive(self):
        """The shared pool always has the reserved CPU, and an exclusive set never does."""
        return self.cpus if self.kind == "pinned" and RESERVED_CPU not in self.cpus else frozenset()


def running_containers(node):
    """Those that ran, unchanged, through two readings: so they all ran at one moment."""
    root = node.path("/")
    return _read_all(root) & _read_all(root)


def _read_all(root):
    found = set()
    for bundle in (root / BUNDLES[1:]).glob("*"):
        with suppress(OSError, ValueError):  # It is starting or ending.
            if container := _read(root, bundle):
                found.add(container)
    return found


def _read(root, bundle):
    annotations = json.loads((bundle / "config.json").read_text())["annotations"]
    if annotations["io.kubernetes.cri.container-type"] != "container":
        return None
    process = root / "proc" / (bundle / "init.pid").read_text().strip()
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    groups = dict(line.split(":", 2)[1:] for line in (process / "cgroup").read_text().splitlines())
    if status["Name"] != "sh" or not any(bundle.name in group for group in groups.values()):
        return None
    mask = int(status["Cpus_allowed"].replace(",", ""), 16)
    minors = {os.minor(path.stat().st_rdev) for path in (process / "root/dev/chaos").glob("*")}
    if "devices" in groups:  # On cgroup v2 the rules are a BPF program, which cannot be read back.
        rules = Path(f"/sys/fs/cgroup/devices{groups['devices']}/devices.list").read_text()
        minors = {minor for minor in minors if f"c {LOCAL_MAJOR}:{minor} rw" in rules}
    (process / "root/dev/null").stat()  # It was still alive, so the listing above was whole.
    return Container(
        id=bundle.name,
        pod=annotations["io.kubernetes.cri.sandbox-name"],
        cpus=frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1),
        devices=frozenset(DEVICES[minor] for minor in minors),
    )


class Checker:
    """The rules that hold at every moment."""

    def __init__(self, node):
        self.node = node
        self.orm_away = False
        """While set, a container that starts may overlap an exclusive CPU."""
        self.seen = {}
        self._excused = set()

    def violations(self):
        containers = running_containers(self.node)
        found = []
        for now in containers:
            before = self.seen.get(now.id)
            if not before and self.orm_away:
                self._excused.add(now.id)
            if before and before.exclusive and before.cpus != now.cpus:
                found.append(f"{now.pod} lost its CPUs: {set(before.cpus)} became {set(now.cpus)}")
            if len(now.devices) != (now.kind in ("plugged", "claimed")):
                found.append(f"{now.pod} has the devices {set(now.devices)}")
            self.seen[now.id] = now
        for a, b in combinations(containers, 2):
            if both := a.devices & b.devices:
                found.append(f"{a.pod} and {b.pod} both hold {set(both)}")
            both = a.exclusive & b.cpus | b.exclusive & a.cpus
            if both and not {a.id, b.id} & self._excused:
                found.append(f"{a.pod} and {b.pod} both run on exclusive CPU {set(both)}")
        return found

    def close_window(self):
        """The ORM has resynchronised: nothing is excused any more."""
        self.orm_away = False
        self._excused.clear()


def disagreements(node):
    """Empty once all has settled."""
    if unready := [s for s in SERVICES if not node.fetch(http_port(node, s), "/readyz")]:
        return [f"not ready: {', '.join(unready)}"]
    return differing_views(node)


def differing_views(node):
    """Where cgroups, Kubernetes and `bayplan status` differ."""
    containers = running_containers(node)
    try:
        (reported,) = json.loads(node.run(["bayplan", "status", "-o", "json"]))["nodes"]
    except (SandboxError, ValueError) as error:
        return [f"bayplan status: {error}"]
    if running_containers(node) != containers:
        return ["containers are still starting or stopping"]
    return [
        *_cpu_disagreements(containers),
        *_status_disagreements(node, containers, reported),
        *_capacity_disagreements(node),
    ]


def _cpu_disagreements(containers):
    held = [cpu for container in containers for cpu in container.exclusive]
    if len(held) != len(set(held)):
        yield f"an exclusive CPU has two holders: {held}"
    for container in containers:
        if not container.exclusive and container.cpus & set(held):
            yield f"{container.pod} still runs on an exclusive CPU"


def _status_disagreements(node, containers, reported):
    holdings = {pod["name"]: pod["containers"][0] for pod in reported["pods"] if pod["containers"]}
    for container in containers:
        said = holdings.pop(container.pod, {"cpus": [], "devices": []})
        ids = [device["id"] for device in said["devices"]]
        devices = {name for name in DEVICES if any(name in id_ for id_ in ids)}
        if (set(said["cpus"]), devices) != (container.exclusive, container.devices):
            yield f"status says {said}, but found {container}"
    # A pod that is admitted holds its hardware before its container starts.
    pods = (node.cluster.read(PODS) or {}).get("items", [])
    waiting = {p["metadata"]["name"] for p in pods if p["status"]["phase"] != "Failed"}
    for name, said in holdings.items():
        if (said["cpus"] or said["devices"]) and name not in waiting:
            yield f"status says that {name}, which has ended, holds {said}"


def _capacity_disagreements(node):
    status = (node.cluster.read("/api/v1/nodes/sandbox") or {}).get("status", {})
    if (offered := status.get("allocatable", {}).get("example.com/plugged")) != str(len(PLUGGED)):
        yield f"the node offers {offered} of {len(PLUGGED)} plugged devices"
    slices = (node.cluster.read("/apis/resource.k8s.io/v1/resourceslices") or {}).get("items", [])
    listed = [device for each in slices for device in each["spec"].get("devices", [])]
    if len(listed) != len(CLAIMED):
        yield f"ResourceSlices list {len(listed)} of {len(CLAIMED)} devices"
