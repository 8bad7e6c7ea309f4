"""`bayplan sandbox`, through the command, as people use it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.isolation import KUBELET_SYSCTLS
from bayplan.sandbox.options import IMAGE, Options
from bayplan.sandbox.sandbox import Sandbox
from testkit.sandbox import one_at_a_time, require_sandbox
from testkit.waiting import wait_for

HOME = toolchain.cache_dir() / "command-sandbox"
COMMAND = [sys.executable, "-m", "bayplan.cli", "sandbox"]
HOST_PATHS = ["/etc/bayplan-sandbox-test", "/opt/bayplan-sandbox-test"]
ENVIRONMENT = os.environ | {"BAYPLAN_SANDBOX_DIR": str(HOME)}


def sandbox(*arguments, stdin=""):
    return subprocess.run(
        [*COMMAND, *arguments], env=ENVIRONMENT, input=stdin, capture_output=True, text=True
    )


def succeeds(*arguments, stdin=""):
    done = sandbox(*arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout


def host_state():
    sysctls = [*KUBELET_SYSCTLS, "net/ipv4/ip_forward", "kernel/hostname"]
    return {
        "cgroups": [f for f, _, _ in os.walk("/sys/fs/cgroup") if "bayplan" in f or "kube" in f],
        "mounts": [m for m in Path("/proc/mounts").read_text().split() if "sandbox" in m],
        "links": sorted(os.listdir("/sys/class/net")),
        "sysctls": [Path("/proc/sys", name).read_text() for name in sysctls],
        "folders": [os.path.exists(f) for f in (HOME, "/var/lib/kubelet", "/run/containerd")],
        "made": [os.path.exists(folder) for folder in HOST_PATHS],
        "processes": processes_naming(HOME),
    }


def processes_naming(path):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    return [line for line in listing.splitlines() if str(path) in line]


@pytest.fixture(scope="module")
def turn():
    require_sandbox()
    boot.fetch_programs(Options(cluster_network=True), print)
    with one_at_a_time():
        yield


@pytest.fixture
def before(turn):
    sandbox("down")
    yield host_state()
    sandbox("down")


def test_a_session_from_up_to_down_leaves_the_host_as_it_was(before):
    assert "bayplan sandbox down" in succeeds("up", "--services", "none", "--cluster-network")
    assert "already running" in sandbox("up").stderr
    assert host_state() != before

    succeeds("exec", "--", "mkdir", *HOST_PATHS)
    assert succeeds("exec", "--", "cat", stdin="passed on") == "passed on"
    assert sandbox("exec", "--", "sh", "-c", "exit 7").returncode == 7
    assert set(succeeds("exec", "--", "ls", "/sys/class/net").split()) >= {"lo", "cni0"}
    # A link to anywhere else would have a device behind it, or a peer in the host's namespace.
    assert succeeds("exec", "--", "sh", "-c", "ls /sys/class/net/cni0/brif") == ""
    assert (
        succeeds(
            "exec", "--", "find", "/sys/class/net/", "-lname", "*", "!", "-lname", "*/virtual/*"
        )
        == ""
    )

    serve = "echo hello >/tmp/index.html; exec httpd -f -h /tmp"
    kubectl = ("exec", "--", "kubectl")
    succeeds(
        *kubectl, "run", "web", f"--image={IMAGE}", "--port=80", "--expose", "--", "sh", "-c", serve
    )
    succeeds(*kubectl, "wait", "--for=condition=Ready", "pod/web", "--timeout=90s")
    for name in ("kubelet", "containerd", "apiserver", "redis"):
        pid = Sandbox(HOME).pid(name)
        succeeds("restart", name)
        assert Sandbox(HOME).pid(name) not in (0, pid)
    fetch = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 2 web.default.svc 80"
    wait_for(lambda: "hello" in sandbox(*kubectl, "exec", "web", "--", "sh", "-c", fetch).stdout)
    assert "there are etcd" in sandbox("restart", "nonsense").stderr

    succeeds("down")
    wait_for(lambda: host_state() == before)
    assert "no sandbox is running" in sandbox("exec", "--", "true").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_start_leaves_nothing(before, number):
    # A shell's background job inherits a SIGINT that is ignored.
    command = ["env", "--default-signal=INT", *COMMAND, "up"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as starting:
        wait_for((HOME / "logs/containerd.log").exists, within=90)
        starting.send_signal(number)
    if number == signal.SIGKILL:
        os.kill(Sandbox(HOME).init_pid, signal.SIGKILL)
        assert host_state() != before
        succeeds("down")
    wait_for(lambda: host_state() == before)


def test_a_bad_inventory_ends_the_start_with_the_services_own_words(before, tmp_path):
    (tmp_path / "bad.yaml").write_text("apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\nx: 1\n")
    done = sandbox("up", "--services", "device-plugin", "--config", tmp_path / "bad.yaml")
    assert done.returncode == 2
    assert "bad.yaml" in done.stderr
    assert "Traceback" not in done.stderr
    wait_for(lambda: host_state() == before)


def test_a_folder_with_other_files_is_never_used_or_removed(tmp_path):
    require_sandbox()
    (tmp_path / "precious").touch()
    environment = os.environ | {"BAYPLAN_SANDBOX_DIR": str(tmp_path)}
    assert subprocess.run([*COMMAND, "up"], env=environment).returncode == 2
    assert subprocess.run([*COMMAND, "down"], env=environment).returncode == 0
    assert (tmp_path / "precious").exists()
