"""Runs a command in the emulated machine, with Debian 13's QEMU and kernel.

The guest sees the host's files read-only, under a layer in its own memory. It can write only to the
folder in which its logs are kept.

    PYTHONPATH=tests python -m hardware.guest COMMAND...
"""

import compileall
import glob
import itertools
import lzma
import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import bayplan  # pants: no-infer-dep
from bayplan.sandbox import boot, fetch, toolchain
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.sandbox import SYSTEM_PATH
from hardware import machine
from testkit.processes import short_folder
from testkit.sandbox import one_at_a_time

TIME_LIMIT = float(os.environ.get("BAYPLAN_GUEST_SECONDS") or 3600)
SILENCE_SECONDS = 300
"""A guest that has printed nothing for so long has hung, and others are waiting."""
SUITE = "trixie"
QEMU_SUITE = f"{SUITE}-backports"
"""The suite's own QEMU 10.0 has a race. While one CPU changes the memory map, as enabling a PCI
device does, another's access can reach the wrong device. The guest then hangs, or QEMU aborts."""
VERDICT = "guest command exited with status"
LOGS = toolchain.cache_dir() / "test-logs/hardware"
PROGRAM_FILES = (
    *("bin/udevadm", "lib/systemd/systemd-udevd", "lib/systemd/network/*.link"),
    *("lib/udev/rules.d/*", "lib/udev/*_id", "bin/kmod", "sbin/modprobe", "bin/ip"),
    *("bin/rdma", "lib/*-linux-gnu/*.so*"),
)

INIT = """\
#!/busybox sh
set -e
/busybox mkdir -p /bin /host /layer /merged
/busybox --install -s /bin
export PATH=/bin
for module in $(cat /boot-modules); do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
cp -a /added /layer/upper
mkdir /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /merged
mount -t proc proc /merged/proc
mount -t sysfs sysfs /merged/sys
# As systemd and Talos mount it.
mount -t cgroup2 -o nsdelegate cgroup2 /merged/sys/fs/cgroup
mount -t devtmpfs dev /merged/dev
mount -t tmpfs run /merged/run
# Containers' own overlays cannot be written on top of an overlay, so the sandbox lives here.
mkdir -p /merged/guest
mount -t tmpfs guest /merged/guest
mkdir /merged/guest/logs
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 logs /merged/guest/logs
ip link set lo up
cp /busybox /command /merged/guest
exec switch_root /merged /guest/busybox sh /guest/command
"""


def fetched(name, packages, **options):
    """A folder in the cache with these Debian packages unpacked in it."""
    folder = toolchain.cache_dir() / "guest" / name
    if not folder.exists():
        print(f"Fetching {name} into {folder.parent} (once)", flush=True)
        partial = folder.with_suffix(f".{os.getpid()}")
        partial.mkdir(parents=True)
        try:
            fetch.from_apt(packages, partial, **options)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def emulator():
    """It needs a newer C library than the host may have, so it runs through its own loader."""
    packages = ["qemu-system-x86", "seabios"]
    root = fetched(f"qemu-{QEMU_SUITE}", packages, debian_suite=QEMU_SUITE, self_contained=True)
    root /= "usr"
    libraries = root / "lib/x86_64-linux-gnu"
    return [
        *("env", f"QEMU_MODULE_DIR={libraries}/qemu", libraries / "ld-linux-x86-64.so.2"),
        *("--library-path", libraries, root / "bin/qemu-system-x86_64"),
        *("-L", root / "share/qemu", "-L", root / "share/seabios"),
    ]


def kernel():
    """Its image, and the folder of its modules."""
    newest = "?reverse-depends(?exact-name(linux-image-amd64))"
    root = fetched(f"linux-{SUITE}", [newest], debian_suite=SUITE)
    [image], [modules] = root.glob("boot/vmlinuz-*"), root.glob("usr/lib/modules/*")
    return image, modules


def programs():
    """From the host's own suite, since they run on the host's libraries."""
    return fetched("programs", ["udev", "kmod", "iproute2"])


def in_load_order(folder, names):
    """The code of these modules and of those that they need, by name."""
    files = {file.name.split(".")[0].replace("-", "_"): file for file in folder.rglob("*.ko.xz")}
    loaded = {}

    def load(name):
        if name in files and name not in loaded:  # The others are built in.
            code = lzma.decompress(files[name].read_bytes())
            for other in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                load(other.replace("-", "_"))
            loaded[name] = code

    for name in names:
        load(name)
    return loaded


def add_drivers(root, modules, unpacked):
    """Puts udev and the modules in root/added, which the guest lays over the host's files."""
    usr = root / "added/usr"
    for prefix, pattern in itertools.product((unpacked, unpacked / "usr"), PROGRAM_FILES):
        for file in glob.glob(pattern, root_dir=prefix):  # Path.glob skips a dangling link.
            (usr / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(prefix / file, usr / file, follow_symlinks=False)
    kept = usr / "lib/modules" / modules.name
    kept.mkdir(parents=True)
    for index in modules.glob("modules.*"):
        shutil.copy(index, kept)
    at_boot = in_load_order(modules, machine.BOOT_MODULES)
    for name, code in (at_boot | in_load_order(modules, machine.MODULES)).items():
        (kept / f"{name}.ko").write_bytes(code)
    inside = kept.relative_to(root)
    (root / "boot-modules").write_text("".join(f"/{inside}/{name}.ko\n" for name in at_boot))
    depmod = ["depmod", "--basedir", usr, modules.name]
    libraries = {"LD_LIBRARY_PATH": str(usr / "lib/x86_64-linux-gnu")}
    subprocess.run(depmod, executable=usr / "bin/kmod", env=libraries, check=True)


def write_initramfs(root, command):
    busybox = toolchain.program("busybox")
    shutil.copy(busybox, root / "busybox")
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    variables = {
        "PATH": f"{os.environ['PATH']}:{SYSTEM_PATH}",
        "HOME": "/guest",
        "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NO_COLOR": "1",
        "BAYPLAN_CACHE_DIR": "/guest/cache",
        "BAYPLAN_SANDBOX_PATIENCE": "10",
        "BAYPLAN_LOGS_ON_HOST": str(LOGS),
    }
    tools = toolchain.cache_dir() / "tools"
    lines = [
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"mkdir /guest/cache && ln -s {shlex.quote(str(tools))} /guest/cache/tools",
        "/usr/lib/systemd/systemd-udevd --daemon --resolve-names=never 2>/guest/logs/udev.log",
        # A guest that hangs or is killed must leave its logs too.
        "while :; do cp -u /guest/cache/sandbox/logs/* /guest/logs; sleep 10; done 2>/dev/null &",
        f"cd {shlex.quote(os.getcwd())} && {shlex.join(command)}",
        f'echo "{VERDICT} $?"',
        "/guest/busybox dmesg >/guest/logs/kernel.log",
        "/guest/busybox poweroff -f",
    ]
    (root / "command").write_text("\n".join(lines) + "\n")
    pack = '"$0" find . | "$0" cpio -o -H newc >../initramfs'
    run(["sh", "-c", pack, busybox], cwd=root)
    return root.parent / "initramfs"


def run_in_guest(command):
    """Prints the guest's console as it comes, and returns the command's exit status."""
    if problem := boot.obstacle() or (platform.machine() != "x86_64" and "the guest needs x86-64"):
        raise SandboxError(problem)
    with ThreadPoolExecutor() as threads:
        qemu, (image, modules), unpacked = threads.map(
            lambda get: get(), [emulator, kernel, programs]
        )
    with short_folder() as folder:
        add_drivers(folder / "root", modules, unpacked)
        arguments = [
            *(*qemu, *machine.qemu_arguments(LOGS, folder), "-kernel", image),
            *("-initrd", write_initramfs(folder / "root", command)),
            *("-append", " ".join(machine.KERNEL_ARGUMENTS)),
        ]
        for sources in bayplan.__path__:  # The guest would take a minute to compile them.
            compileall.compile_dir(sources, quiet=2)
        print("Waiting for this machine's other sandboxes, if there are any", flush=True)
        with one_at_a_time():
            shutil.rmtree(LOGS, ignore_errors=True)
            LOGS.mkdir(parents=True)
            return watch(arguments, folder / "monitor")


def watch(arguments, monitor):
    """Gives the command's exit status."""
    print(f"Booting the guest. Its logs will be in {LOGS}", flush=True)
    status = None
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:

        def limit(seconds):
            timer = threading.Timer(seconds, end, [guest, monitor])
            timer.daemon = True
            timer.start()
            return timer

        whole, silence = limit(TIME_LIMIT), limit(SILENCE_SECONDS)
        try:
            for raw in guest.stdout:
                silence.cancel()
                silence = limit(SILENCE_SECONDS)
                line = raw.decode(errors="replace").rstrip()
                print(line, flush=True)
                if verdict := re.search(f"{VERDICT} ([0-9]+)", line):
                    status = int(verdict[1])
        finally:
            whole.cancel()
            silence.cancel()
            guest.kill()
    if status is None:
        raise SandboxError(
            f"the guest stopped, printed nothing for {SILENCE_SECONDS} s, "
            f"or passed BAYPLAN_GUEST_SECONDS={TIME_LIMIT:g}"
        )
    return status


def end(guest, monitor):
    """Has the kernel panic first, which shows what each of its tasks was waiting for."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as qemu:
        qemu.settimeout(5)
        qemu.connect(str(monitor))
        qemu.sendall(b"nmi\n")
        time.sleep(20)  # The panic ends the guest sooner, unless the emulator itself has hung.
    guest.kill()


if __name__ == "__main__":
    try:
        sys.exit(run_in_guest(sys.argv[1:]))
    except SandboxError as error:
        sys.exit(str(error))
