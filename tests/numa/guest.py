"""Runs a command in an emulated machine with two NUMA nodes and cgroup v2.

The guest has 2 sockets of 2 cores of 2 threads, and two disks on node 1. It sees the host's files
read-only, under a layer in its own memory, and has no network card. It can write only to the
folder in which the sandbox's logs are kept.

    PYTHONPATH=tests python tests/numa/guest.py COMMAND...
"""

import compileall
import gzip
import lzma
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import bayplan  # pants: no-infer-dep
from bayplan.sandbox import boot, fetch, toolchain
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import Options
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.processes import short_folder
from testkit.sandbox import one_at_a_time

TIME_LIMIT = float(os.environ.get("BAYPLAN_GUEST_SECONDS") or 3600)
MODULES = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "overlay", "bridge", "veth")
QEMU = "qemu-system-x86_64"
QEMU_PACKAGES = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"]
VERDICT = "guest command exited with status"
LOGS = toolchain.cache_dir() / "test-logs/numa"
KERNEL_ARGUMENTS = (
    *("console=ttyS0", "loglevel=1", "panic=-1"),
    # The kernel must not move pages by itself, or it would do the ORM's work.
    "numa_balancing=disable",
    # Emulated CPUs stall on a busy host, and the kernel would then fall back on a very slow clock.
    *("tsc=reliable", "no_timer_check", "nowatchdog"),
    *("mitigations=off", "init_on_alloc=0", "audit=0", "norandmaps"),
)

INIT = """\
#!/busybox sh
set -e
/busybox mkdir -p /bin /host /layer /merged
/busybox --install -s /bin
export PATH=/bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /merged
mount -t proc proc /merged/proc
mount -t sysfs sysfs /merged/sys
# As systemd and Talos mount it.
mount -t cgroup2 -o nsdelegate cgroup2 /merged/sys/fs/cgroup
mount -t devtmpfs dev /merged/dev
# Containers' own overlays cannot be written on top of an overlay, so the sandbox lives here.
mkdir -p /merged/guest
mount -t tmpfs guest /merged/guest
mkdir /merged/guest/logs
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 logs /merged/guest/logs
ip link set lo up
cp /busybox /command /merged/guest
exec switch_root /merged /guest/busybox sh /guest/command
"""


def fetched(name, packages):
    """A folder in the cache with these Debian packages unpacked in it."""
    folder = toolchain.cache_dir() / "guest" / name
    if not folder.exists():
        print(f"Fetching {packages[0]} into {folder} (once)", flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            fetch.from_apt(packages, partial)
        except SandboxError as error:
            raise SandboxError(
                f"cannot fetch {packages[0]}: {error}\n"
                f"The guest needs {QEMU} on PATH, and a kernel in /boot with its modules, which "
                f"must include {', '.join(MODULES)}. On Debian: apt install qemu-system-x86 "
                "linux-image-amd64"
            ) from None
        partial.rename(folder)
    return folder


def emulator():
    if found := shutil.which(QEMU):
        return [found]
    root = fetched("qemu", QEMU_PACKAGES)
    libraries = [root / "usr/lib/x86_64-linux-gnu", root / "lib/x86_64-linux-gnu"]
    return [
        *("env", f"LD_LIBRARY_PATH={libraries[0]}:{libraries[1]}"),
        *(f"QEMU_MODULE_DIR={libraries[0]}/qemu", root / "usr/bin" / QEMU),
        *("-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios"),
    ]


def kernel():
    """Debian's kernel and its modules, or else the host's own."""
    try:
        roots, failure = [fetched("kernel", ["linux-image-amd64"])], None
    except SandboxError as error:
        roots, failure = [], error
    # apt also leaves out a kernel that the host has installed.
    for root in (*roots, Path("/")):
        for image in sorted(root.glob("boot/vmlinuz-*"), reverse=True):
            release = image.name.removeprefix("vmlinuz-")
            for modules in (root / "lib/modules" / release, root / "usr/lib/modules" / release):
                if modules.is_dir():
                    return image, modules
    raise failure or SandboxError("Debian's linux-image-amd64 brought no kernel")


def unpacked(module):
    if module.suffix == ".zst":
        return subprocess.check_output(["zstd", "--decompress", "--stdout", module])
    opener = {".xz": lzma.open, ".gz": gzip.open}.get(module.suffix, open)
    with opener(module, "rb") as file:
        return file.read()


def modules_in_load_order(folder):
    files = {file.name.split(".")[0].replace("-", "_"): file for file in folder.rglob("*.ko*")}
    loaded = {}

    def load(name):
        if name in files and name not in loaded:  # The others are built in.
            code = unpacked(files[name])
            for other in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                load(other.replace("-", "_"))
            loaded[name] = code

    for name in MODULES:
        load(name)
    return loaded


def write_initramfs(folder, modules, command):
    root, busybox = folder / "root", toolchain.program("busybox")
    (root / "modules").mkdir(parents=True)
    for number, (name, code) in enumerate(modules_in_load_order(modules).items()):
        (root / f"modules/{number:02}-{name}.ko").write_bytes(code)
    shutil.copy(busybox, root / "busybox")
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": "/guest",
        "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NO_COLOR": "1",
        "BAYPLAN_CACHE_DIR": "/guest/cache",
        "BAYPLAN_SANDBOX_PATIENCE": "10",
    }
    tools = toolchain.cache_dir() / "tools"
    lines = [
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"mkdir /guest/cache && ln -s {shlex.quote(str(tools))} /guest/cache/tools",
        # A guest that hangs or is killed must leave its logs too.
        "while :; do cp -u /guest/cache/sandbox/logs/* /guest/logs; sleep 10; done 2>/dev/null &",
        f"cd {shlex.quote(os.getcwd())} && {shlex.join(command)}",
        f'echo "{VERDICT} $?"',
        "/guest/busybox poweroff -f",
    ]
    (root / "command").write_text("\n".join(lines) + "\n")
    pack = '"$0" find . | "$0" cpio -o -H newc >../initramfs'
    run(["sh", "-c", pack, busybox], cwd=root)
    return folder / "initramfs"


def machine_arguments():
    arguments = [
        *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-machine", "q35", "-accel", "tcg", "-cpu", "Nehalem"),
        *("-smp", "8,sockets=2,cores=2,threads=2", "-m", "4G"),
        *("-fsdev", "local,id=host,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-device", "virtio-9p-pci,fsdev=host,mount_tag=host,bus=pcie.0"),
        *("-fsdev", f"local,id=logs,path={LOGS},security_model=none"),
        *("-device", "virtio-9p-pci,fsdev=logs,mount_tag=logs,bus=pcie.0"),
    ]
    for node, cpus in enumerate(["0-3", "4-7"]):
        arguments += ["-object", f"memory-backend-ram,id=memory{node},size=2G"]
        arguments += ["-numa", f"node,nodeid={node},cpus={cpus},memdev=memory{node}"]
    arguments += ["-device", "pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0"]
    for disk in (1, 2):
        arguments += ["-blockdev", f"null-co,node-name=disk{disk},size=1048576,read-zeroes=on"]
        arguments += ["-device", f"pcie-root-port,id=port{disk},bus=far,chassis={disk}"]
        arguments += ["-device", f"virtio-blk-pci,drive=disk{disk},bus=port{disk}"]
    return arguments


def run_in_guest(command):
    """Prints the guest's console as it comes, and returns the command's exit status."""
    if problem := boot.obstacle() or (platform.machine() != "x86_64" and "the guest needs x86-64"):
        raise SandboxError(problem)
    boot.fetch_programs(Options(kubernetes=NEWEST_KUBERNETES, cgroup_driver="systemd"), print)
    toolchain.program("crun")
    qemu, (image, modules) = emulator(), kernel()
    with short_folder() as folder:
        arguments = [
            *(*qemu, *machine_arguments(), "-kernel", image),
            *("-initrd", write_initramfs(folder, modules, command)),
            *("-append", " ".join(KERNEL_ARGUMENTS)),
        ]
        for sources in bayplan.__path__:  # The guest would take a minute to compile them.
            compileall.compile_dir(sources, quiet=2)
        print("Waiting for this machine's other sandboxes, if there are any", flush=True)
        with one_at_a_time():
            shutil.rmtree(LOGS, ignore_errors=True)
            LOGS.mkdir(parents=True)
            return watch(arguments)


def watch(arguments):
    print(f"Booting the guest. Its sandbox's logs will be in {LOGS}", flush=True)
    status = None
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        limit = threading.Timer(TIME_LIMIT, guest.kill)
        limit.start()
        try:
            for raw in guest.stdout:
                line = raw.decode(errors="replace").rstrip()
                print(line, flush=True)
                if verdict := re.search(f"{VERDICT} ([0-9]+)", line):
                    status = int(verdict[1])
        finally:
            limit.cancel()
            guest.kill()
    if status is None:
        raise SandboxError(
            f"the guest stopped, or passed BAYPLAN_GUEST_SECONDS={TIME_LIMIT:g}, before it finished"
        )
    return status


if __name__ == "__main__":
    try:
        sys.exit(run_in_guest(sys.argv[1:]))
    except SandboxError as error:
        sys.exit(str(error))
