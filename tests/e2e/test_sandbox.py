"""`bayplan sandbox`, through the command, as people use it."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.isolation import KUBELET_SYSCTLS
from bayplan.sandbox.options import DEMO, IMAGE, Options
from bayplan.sandbox.sandbox import Sandbox
from testkit.sandbox import Node, one_at_a_time, pod, require_sandbox
from testkit.waiting import stays, wait_for

HOME = toolchain.cache_dir() / "command-sandbox"
COMMAND = [sys.executable, "-m", "bayplan.cli", "sandbox"]
HOST_PATHS = ["/etc/bayplan-sandbox-test", "/opt/bayplan-sandbox-test"]
IDENTITY = ["/etc/hostname", "/etc/machine-id", "/proc/sys/kernel/random/boot_id"]
ENVIRONMENT = os.environ | {"BAYPLAN_SANDBOX_DIR": str(HOME)}


def sandbox(*arguments, stdin=""):
    return subprocess.run(
        [*COMMAND, *arguments], env=ENVIRONMENT, input=stdin, capture_output=True, text=True
    )


def succeeds(*arguments, stdin=""):
    done = sandbox(*arguments, stdin=stdin)
    print("$ bayplan sandbox", *arguments, f"\n{done.stdout[-2000:]}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def host_state():
    sysctls = [*KUBELET_SYSCTLS, "net/ipv4/ip_forward", "kernel/hostname"]
    sysctls += ["fs/file-max", "fs/nr_open", "kernel/core_pattern"]  # systemd's favourites.
    return {
        "cgroups": [f for f, _, _ in os.walk("/sys/fs/cgroup") if "bayplan" in f or "kube" in f],
        "mounts": [m for m in Path("/proc/mounts").read_text().split() if "sandbox" in m],
        "links": sorted(os.listdir("/sys/class/net")),
        "sysctls": [Path("/proc/sys", name).read_text() for name in sysctls],
        "folders": [os.path.exists(f) for f in (HOME, "/var/lib/kubelet", "/run/containerd")],
        "made": [os.path.exists(folder) for folder in HOST_PATHS],
        "identity": [f.read_text() for f in map(Path, IDENTITY) if f.exists()],
        "processes": processes_naming(HOME),
    }


def processes_naming(path):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    return [line for line in listing.splitlines() if str(path) in line]


@pytest.fixture(scope="module")
def turn():
    require_sandbox()
    boot.fetch_programs(Options(cluster_network=True, cgroup_driver="systemd"), print)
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
    assert succeeds("exec", "--", "ls", "/proc/irq") == ""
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
        pid = Node(HOME).pid(name)
        succeeds("restart", name)
        assert Node(HOME).pid(name) not in (0, pid)
    fetch = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 2 web.default.svc 80"
    wait_for(lambda: "hello" in sandbox(*kubectl, "exec", "web", "--", "sh", "-c", fetch).stdout)
    assert "there are etcd" in sandbox("restart", "nonsense").stderr

    succeeds("down")
    wait_for(lambda: host_state() == before)
    assert "no sandbox is running" in sandbox("exec", "--", "true").stderr


@pytest.fixture
def version(request):
    """Fetched or built here, where no time limit runs."""
    require_sandbox()
    toolchain.program("kubelet", kubernetes=request.param)
    return request.param


@pytest.mark.timeout(420)
@pytest.mark.parametrize(
    ("count", "version"),
    [
        (3, toolchain.NEWEST_KUBERNETES),
        pytest.param(2, "1.36.3", marks=pytest.mark.slow),
        pytest.param(2, "1.34.3", marks=pytest.mark.slow),
    ],
    indirect=["version"],
)
def test_a_cluster_of_systemd_nodes_does_the_main_job(count, version, before, tmp_path):
    inventory = tmp_path / "inventory.yaml"
    stick = "  - {name: example.com/stick, paths: [/dev/stick]}\n"
    inventory.write_text((DEMO / "inventory.yaml").read_text() + stick)
    succeeds(
        *("up", f"--nodes={count}", f"--kubernetes={version}", "--cgroup-driver=systemd"),
        *("--cluster-network", f"--config={inventory}"),
    )
    first, *_, last = nodes = Node(HOME).nodes
    assert [node.name for node in nodes] == ["sandbox", "sandbox-2", "sandbox-3"][:count]

    the_demos_pods_get_their_hardware(first)
    a_pod_lands_by_its_device_and_serves_the_other_nodes(first, last)

    def reported():
        status = json.loads(succeeds(*on(last), "bayplan", "status", "-o", "json"))
        return {each["name"]: [p["name"] for p in each["pods"]] for each in status["nodes"]}

    assert list(reported()) == [each.name for each in nodes]
    wait_for(lambda: "holder" in reported()[last.name])
    assert set(succeeds(*on(first), "bayplan", "status").split()) >= {each.name for each in nodes}

    pids = [node.pid("orm") for node in (first, last)]
    succeeds("restart", "orm", "--node", last.name)
    assert first.pid("orm") == pids[0]
    assert last.pid("orm") not in (0, pids[1])
    assert f'"node": "{last.name}"' in succeeds("logs", "orm", "--node", last.name)
    assert "there are sandbox, sandbox-2" in sandbox("reboot", "nonsense").stderr

    a_node_that_is_cut_off_reaches_nothing_until_it_is_let_back(last)
    a_reboot_keeps_the_disk_and_the_devices(first, last)

    succeeds("down")
    wait_for(lambda: host_state() == before)


def on(node):
    return "exec", "--node", node.name, "--"


def the_demos_pods_get_their_hardware(cluster):
    for manifest in ("pods.yaml", "pinned-pod.yaml"):
        cluster.apply((DEMO / manifest).read_text())
    for name in ("plugin-pod", "claim-pod", "pinned-pod"):
        cluster.wait_running(name)
    for node in cluster.nodes:
        node.run(["systemctl", "daemon-reload"])
    cluster.pod_exec("plugin-pod", "true </dev/fuse")
    cluster.pod_exec("claim-pod", "true </dev/net/tun")
    assert cluster.pod_exec("pinned-pod", "nproc") == "1"
    assert ".scope" in cluster.pod_exec("pinned-pod", "cat /proc/self/cgroup")


def a_pod_lands_by_its_device_and_serves_the_other_nodes(first, last):
    succeeds(*on(last), "mknod", "/dev/stick", "c", "240", "0")
    assert not first.path("/dev/stick").exists()
    serve = "ls /dev/stick >/tmp/index.html; exec httpd -f -h /tmp"
    holder = pod("holder", limits={"example.com/stick": 1}, command=serve)
    holder["metadata"]["labels"] = {"app": "holder"}
    assert first.run_pod(holder)["spec"]["nodeName"] == last.name
    first.kubectl("expose", "pod", "holder", "--port=80")
    fetch = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 2 holder.default.svc 80 || true"
    for node in first.nodes:
        first.run_pod(pod(node.name, nodeName=node.name))
        wait_for(lambda name=node.name: "/dev/stick" in first.pod_exec(name, fetch))


def a_node_that_is_cut_off_reaches_nothing_until_it_is_let_back(node):
    def reaches_the_api_server():
        ask = node.entering(["kubectl", "--request-timeout=1s", "get", "--raw=/version"])
        return subprocess.run(ask, capture_output=True).returncode == 0

    node.cut_off()
    stays(lambda: not reaches_the_api_server())
    node.let_back()
    wait_for(reaches_the_api_server)


def a_reboot_keeps_the_disk_and_the_devices(first, last):
    def restarts(name):
        (status,) = first.read_pod(name)["status"]["containerStatuses"]
        return "running" in status["state"] and status["restartCount"]

    files = ["/run/mark", "/var/lib/mark", "/dev/mark"]
    last.run(["touch", *files])
    last.kill()
    assert f"sandbox reboot {last.name}" in sandbox(*on(last), "true").stderr
    assert succeeds("logs", "kubelet", "--node", last.name)
    succeeds("reboot", last.name)
    assert [last.path(file).exists() for file in files] == [False, True, True]
    wait_for(lambda: restarts(last.name) == 1, within=60)
    assert restarts(first.name) == 0


@pytest.mark.slow
def test_a_node_pretends_to_be_a_captured_machine(before, shared_data, tmp_path):
    with tarfile.open(shared_data / "machines/intel-2s-sriov-vfs.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    inventory = tmp_path / "inventory.yaml"
    functions = "  - {name: example.com/vf, pci: {vendor: '8086', device: '1520'}}\n"
    inventory.write_text((DEMO / "inventory.yaml").read_text() + functions)
    succeeds("up", f"--machine={tmp_path}", f"--config={inventory}")
    node = Node(HOME)

    def capacity():
        return node.get("node", "sandbox")["status"]["capacity"]

    def cpus():
        (status,) = json.loads(node.run(["bayplan", "status", "-o", "json"]))["nodes"]
        return [cpu for each in status["pods"] for cpu in each["containers"][0]["cpus"]]

    assert capacity()["cpu"] == "24"
    wait_for(lambda: capacity().get("example.com/vf") == "8")
    node.run_pod(pod("big", limits={"cpu": 6, "memory": "1Gi"}))
    wait_for(lambda: len(cpus()) == 6)
    assert len({cpu % 2 for cpu in cpus()}) == 1  # One NUMA node has the even CPUs.

    more = {"name": "main", "resources": {"limits": {"cpu": "8"}, "requests": {"cpu": "8"}}}
    patch = json.dumps({"spec": {"containers": [more]}})
    node.kubectl("patch", "pod", "big", "--subresource=resize", f"--patch={patch}")
    wait_for(lambda: len(cpus()) == 8)

    def limits():
        return node.read_pod("big")["status"]["containerStatuses"][0]["resources"]["limits"]

    wait_for(lambda: limits()["cpu"] == "8", within=90)


@pytest.mark.parametrize(
    "harm",
    ["os.posix_spawnp = fail", "socket.sethostname = fail", "os.posix_spawnp = die"],
    ids=["a request fails", "it cannot start", "it dies"],
)
def test_when_the_first_process_fails_up_shows_why(before, tmp_path, harm):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, socket\n"
        "def fail(*_, **__): raise NotImplementedError('not in this Python')\n"
        "def die(*_, **__): os.write(2, b'not in this Python'); os._exit(1)\n"
        f"if os.getpid() == 1: {harm}\n"
    )
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*COMMAND, "up"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "not in this Python" in done.stderr
    wait_for(lambda: host_state() == before)


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--nodes=0", "try 1 to 16"),
        ("--cgroup-driver=none", "cgroupfs or systemd"),
        ("--machine=/nowhere", "/nowhere does not exist"),
        ("--machine=/etc", "the folder that holds sys/"),
    ],
)
def test_a_bad_option_is_named(option, complaint):
    require_sandbox()
    done = sandbox("up", option)
    assert done.returncode == 2
    assert complaint in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_start_leaves_nothing(before, number):
    # A shell's background job inherits a SIGINT that is ignored.
    command = ["env", "--default-signal=INT", *COMMAND, "up"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as starting:
        wait_for((HOME / "logs/containerd.log").exists, within=90)
        starting.send_signal(number)
    if number == signal.SIGKILL:
        os.kill(Sandbox(HOME).node.init_pid, signal.SIGKILL)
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
