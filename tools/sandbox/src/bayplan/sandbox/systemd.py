"""Makes systemd a node's first process, for kubelet's and runc's systemd cgroup driver.

It sees none of the host's units and cannot change the kernel's settings. It runs two daemons:
D-Bus, over which kubelet and runc ask for slices and scopes, and the node's own `init`.
"""

import ctypes
import os
import shlex
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from bayplan.common import mounts
from bayplan.sandbox import cgroups
from bayplan.sandbox.isolation import FIXED_DEVICES, Layout, shadow

UNITS = Path("/run/systemd/system")
SCRIPTS = Path("/run/node")
_HOSTS_OWN = [
    Path("/etc/systemd"),
    Path("/usr/local/lib/systemd"),
    *(
        Path(prefix, "systemd", name)
        for prefix in ("/lib", "/usr/lib")
        for name in (
            *("system", "system.conf.d", "system-preset", "system-shutdown"),
            *("system-generators", "system-environment-generators"),
        )
    ),
]
_PR_CAPBSET_DROP = 24
# With the first, systemd loads modules even in a container.
DROPPED_CAPABILITIES = {"CAP_SYS_MODULE": 16, "CAP_SYS_BOOT": 22, "CAP_SYS_TIME": 25}
_BUS_CONFIG = """\
<busconfig>
  <type>system</type>
  <auth>EXTERNAL</auth>
  <listen>systemd:</listen>
  <policy context="default">
    <allow own="*"/>
    <allow send_destination="*"/>
    <allow receive_sender="*"/>
  </policy>
  <limit name="max_replies_per_connection">1024</limit>
</busconfig>
"""


def become(layout: Layout, init: list[str]) -> NoReturn:
    """Replace this process with systemd, which runs the command `init`."""
    _hide_the_host(layout)
    _link_device_numbers()
    _write_units(layout, init)
    for capability in DROPPED_CAPABILITIES.values():
        mounts.call_libc("prctl", _PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
    program = os.path.realpath(shutil.which("systemd") or "systemd")
    arguments = ["--system", "--unit=node.target", "--log-target=console", "--show-status=no"]
    os.execve(program, [program, *arguments], {"container": "bayplan-sandbox"})


def _hide_the_host(layout: Layout) -> None:
    for folder in {folder.resolve() for folder in _HOSTS_OWN if folder.is_dir()}:
        mounts.mount("tmpfs", folder, "tmpfs", options="mode=755")
    shadow(Path("/etc/hostname"), f"{layout.name}\n")
    machine_id = uuid.uuid5(uuid.NAMESPACE_URL, str(layout.folder))
    shadow(Path("/etc/machine-id"), f"{machine_id.hex}\n")
    # systemd would take over the host's console, and write into its kernel's log.
    for name in ("console", "tty0", "kmsg"):
        Path("/dev", name).unlink(missing_ok=True)
    Path("/dev/console").symlink_to(layout.init_log)
    os.mknod("/dev/kmsg", stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)
    # It would raise the whole machine's limits, and mount hierarchies that the host lacks.
    settings = Path("/proc/sys")
    for folder in (settings / "net", settings):
        mounts.bind(folder, folder)
    on_v2 = (cgroups.ROOT / "cgroup.controllers").exists()
    for folder in (settings, Path("/sys"), *(() if on_v2 else (cgroups.ROOT,))):
        mounts.set_flags(folder, mounts.READ_ONLY)


def _link_device_numbers() -> None:
    """As udev would. runc tells systemd only of devices that have such a link in /dev/char.

    A container loses any other at the next `systemctl daemon-reload`.
    """
    Path("/dev/char").mkdir(exist_ok=True)
    for name in FIXED_DEVICES.keys() - {"kmsg"}:
        with suppress(FileExistsError):
            Path("/dev/char/{}:{}".format(*FIXED_DEVICES[name])).symlink_to(f"../{name}")


def _write_units(layout: Layout, init: list[str]) -> None:
    SCRIPTS.mkdir()
    (SCRIPTS / "bus.conf").write_text(_BUS_CONFIG)
    bus = ["dbus-daemon", f"--config-file={SCRIPTS}/bus.conf", "--nofork", "--nosyslog"]
    variables = [f"{name}={value}" for name, value in os.environ.items()]
    # Scripts, so that no path has to be quoted by systemd's rules.
    for name, command in (("dbus", bus), ("init", init)):
        log = shlex.quote(str(layout.init_log))
        line = shlex.join(["env", *variables, *command])
        (SCRIPTS / name).write_text(f"exec {line} >>{log} 2>&1\n")
    service = "[Service]\nStandardOutput=null\nTasksMax=infinity\nLimitNOFILE=524288\n"
    # On cgroup v1, the first scope with device rules in a slice makes systemd move that pod's
    # processes out of their scope. These units never run, but bring the controller in beforehand.
    idle = {
        f"devices-in-{parent}.service": (
            f"[Service]\nSlice={parent}.slice\nDevicePolicy=closed\nExecStart=/bin/true"
        )
        for parent in ("kubepods-burstable", "kubepods-besteffort")
    }
    units = idle | {
        "node.target": f"Wants=dbus.socket dbus.service node-init.service\nAfter={' '.join(idle)}",
        "dbus.socket": "[Socket]\nListenStream=/run/dbus/system_bus_socket",
        "dbus.service": (
            f"Requires=dbus.socket\nAfter=dbus.socket\n{service}ExecStart=/bin/sh {SCRIPTS}/dbus"
        ),
        "node-init.service": (
            f"After=dbus.service\n{service}ExecStart=/bin/sh {SCRIPTS}/init\n"
            "Delegate=yes\nOOMPolicy=continue\nIgnoreSIGPIPE=no\nKeyringMode=inherit"
        ),
    }
    UNITS.mkdir(parents=True)
    for name, text in units.items():
        (UNITS / name).write_text(f"[Unit]\nDefaultDependencies=no\n{text}\n")
