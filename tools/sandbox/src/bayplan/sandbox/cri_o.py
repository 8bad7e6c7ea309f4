"""CRI-O, with crun, in containerd's place. No registry has it, so it must be on PATH."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

from bayplan.sandbox.errors import run
from bayplan.sandbox.node_config import write_runtime_wrapper
from bayplan.sandbox.options import IMAGE, PATIENCE, Options
from bayplan.sandbox.sandbox import CRIO_CONFIG, Sandbox
from bayplan.sandbox.systemd import DROPPED_CAPABILITIES

PROGRAMS = ("crio", "pinns", "conmon", "crun", "skopeo")
_STORAGE, _RUN_STORAGE = "/var/lib/containers/storage", "/run/containers/storage"
_NAME = "org.opencontainers.image.ref.name"


def start(sandbox: Sandbox, options: Options) -> None:
    folder = sandbox.node.folder
    write_runtime_wrapper(folder / "crun", sandbox.home / "bin/crun", _spec_edits(options))
    (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (folder / CRIO_CONFIG).write_text(_config(options, sandbox.home, folder, _driver(sandbox)))
    sandbox.spawn("crio", ["crio", f"--config={folder / CRIO_CONFIG}", "--config-dir="])


def import_image(sandbox: Sandbox, archive: Path) -> None:
    """From an OCI archive or one of `docker save`'s, under each name that it has there."""
    with tarfile.open(archive) as tar:
        lists = {
            name: json.load(file)
            for each in tar
            if (name := each.name.removeprefix("./")) in ("manifest.json", "index.json")
            if (file := tar.extractfile(each))
        }
    if "manifest.json" in lists:
        form, names = "docker", [n for image in lists["manifest.json"] for n in image["RepoTags"]]
    else:
        form, names = (
            "oci",
            [each["annotations"][_NAME] for each in lists["index.json"]["manifests"]],
        )
    for name in names:
        copy_image(sandbox, f"{form}-archive:{archive.absolute()}:{name}", name)


def _spec_edits(options: Options) -> Iterator[str]:
    """For sed: what a node inside another machine cannot do. CRI-O has no settings for these."""
    yield 's/"oomScoreAdj": *-[0-9]+/"oomScoreAdj":0/'
    yield 's/"hugepageLimits"/"noHugepageLimits"/'
    # Debian 12's crun refuses the OCI version that CRI-O writes, though it knows every field.
    yield 's/"ociVersion": *"[^"]*"/"ociVersion":"1.0.2"/'
    # On cgroup v1 it cannot write a CPU quota of -1 either. With 0 it sets none.
    yield 's/"quota": *-1/"quota":0/'
    # A privileged container is given every capability, even those that the node lacks.
    bounding = int(Path("/proc/self/status").read_text().split("CapBnd:")[1].split()[0], 16)
    for number, name in enumerate(run(["setpriv", "--list-caps"]).upper().split()):
        dropped = options.cgroup_driver == "systemd" and number in DROPPED_CAPABILITIES.values()
        if dropped or not bounding >> number & 1:
            yield f's/"CAP_{name}"/"CAP_CHOWN"/g'


def copy_image(sandbox: Sandbox, origin: str, name: str) -> None:
    target = stored_image(sandbox, name)
    sandbox.run(["skopeo", "--insecure-policy", "copy", "--quiet", origin, target])


def stored_image(sandbox: Sandbox, name: str) -> str:
    return f"containers-storage:[{_driver(sandbox)}@{_STORAGE}+{_RUN_STORAGE}]{name}"


def _driver(sandbox: Sandbox) -> str:
    return "overlay" if sandbox.ask("can_overlay") else "vfs"


def _config(options: Options, home: Path, node_dir: Path, driver: str) -> str:
    def quoted(path: Path) -> str:
        return json.dumps(str(path))

    return f"""\
[crio]
root = "{_STORAGE}"
runroot = "{_RUN_STORAGE}"
storage_driver = "{driver}"
# After a power cut it would delete its images, and none could be pulled again.
internal_repair = false
clean_shutdown_file = ""

[crio.runtime]
default_runtime = "crun"
cgroup_manager = "{options.cgroup_driver}"
pinns_path = {quoted(home / "bin/pinns")}
# Debian 12's crun does not take -1 for no limit.
pids_limit = 1000000
# These would otherwise change the host.
apparmor_profile = "unconfined"
irqbalance_config_restore_file = "disable"
disable_hostport_mapping = true

[crio.runtime.runtimes.crun]
runtime_path = {quoted(node_dir / "crun")}
runtime_root = "/run/crun"
monitor_path = {quoted(home / "bin/conmon")}
monitor_cgroup = "pod"

[crio.image]
pause_image = "{IMAGE}"
pause_command = ""
signature_policy = {quoted(node_dir / "policy.json")}

[crio.network]
network_dir = {quoted(node_dir / "cni")}
plugin_dirs = [{quoted(home / "cni/bin")}]

[crio.nri]
nri_plugin_dir = "/var/lib/nri/plugins"
nri_plugin_config_dir = "/var/lib/nri/conf.d"
nri_plugin_registration_timeout = "{5 * PATIENCE}s"
nri_plugin_request_timeout = "{2 * PATIENCE}s"
"""
