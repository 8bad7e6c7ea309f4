"""`bayplan plan` and `bayplan topology`, through the command line's own parser."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.cli.workloads.manifests import manifests_of
from bayplan.cli.workloads.objects import read_objects
from bayplan.common.errors import ConfigError
from testkit.machines import unpack_capture
from testkit.workloads import bayplan, cpus, planned, pod, workload

EXAMPLES = Path(__file__).parents[3] / "examples/plan"
INVENTORY = ("--config", EXAMPLES / "inventory.yaml")


def read_manifests(paths):
    return manifests_of(read_objects(paths, print), str(paths[0]), print)


def test_topology_as_json():
    data = json.loads(bayplan("topology", "--sysroot", "example", "-o", "json", *INVENTORY))
    assert data["cpus"][28].items() >= {"id": 28, "core": 12, "socket": 1, "l3": 3}.items()
    assert data["cpus"][28]["numa_node"] == 1
    assert data["numa_nodes"][1] == {
        "id": 1,
        "cpus": [*range(8, 16), *range(24, 32)],
        "memory_bytes": 64 << 30,
        "distances": {"0": 21, "1": 10},
        "huge_pages": {"hugepages-2Mi": 4 << 30},
    }
    assert [device["numa_node"] for device in data["devices"]] == [1, 1, 0]


def test_the_picture_has_each_device_in_its_nodes_box():
    picture = bayplan("topology", "--sysroot", "example", *INVENTORY)
    heading, first, second = picture.split("╭─ NUMA node")
    assert "2 sockets, 2 NUMA nodes, 16 cores, 32 CPUs" in heading
    assert all(part in first for part in ("[0,16]", "example.com/nic", "21 to node 1"))
    assert all(part in second for part in ("[15,31]", "example.com/gpu", "4Gi of hugepages-2Mi"))


@pytest.mark.parametrize(
    ("capture", "drawn", "expected"),
    [
        ("offline-cpu0-node0", "no NUMA node", [5, 7]),
        ("intel-hybrid-1370p", "efficiency  [12] [13]", [2, 3]),
        ("ia64-64-nodes", "NUMA node 63", [2, 3]),
    ],
)
def test_odd_machines_are_drawn_and_planned(shared_data, tmp_path, capture, drawn, expected):
    root, _ = unpack_capture(shared_data, capture, tmp_path)
    assert drawn in bayplan("topology", "--sysroot", root)
    assert cpus(planned([pod(cpu=2)], sysroot=root)) == {"p": expected}


def test_the_example_runs_as_its_comment_says():
    command = (EXAMPLES / "pods.yaml").read_text().splitlines()[0].split()[2:]
    done = subprocess.run(
        [sys.executable, "-m", "bayplan.cli", *command],
        cwd=EXAMPLES.parents[1],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "[8B,24B]" in done.stdout
    assert "B trainer-0" in done.stdout
    assert "needs 6 CPUs on one node; node 0 has 4 free, node 1 has 4" in done.stdout
    assert "It would fit with 4 CPUs for container store, instead of 6" in done.stdout


def test_flags_win_over_the_inventory(tmp_path):
    config = tmp_path / "inventory.yaml"
    config.write_text(
        "apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\n"
        "placement: {mode: observe, reservedCpus: 0-3, topologyPolicy: single-numa-node,\n"
        "  overrides: [{nodeSelector: {pool: a}, reservedCpus: 0-5}]}\n"
    )
    options = "--config", config
    assert cpus(planned([pod(cpu=2)], *options)) == {"p": [4, 20]}
    assert cpus(planned([pod(cpu=2)], *options, "--label", "pool=a")) == {"p": [6, 22]}
    assert cpus(planned([pod(cpu=2)], *options, "--reserved-cpus", "none")) == {"p": [0, 16]}
    assert not planned([pod(cpu=20)], *options)["p"]["admitted"]
    assert planned([pod(cpu=20)], *options, "--topology-policy", "best-effort")["p"]["admitted"]
    assert not planned([pod()], "--cpu-option", "full-pcpus-only")["p"]["admitted"]


@pytest.mark.parametrize(
    ("manifest", "count"),
    [
        (workload("Deployment"), 1),
        (workload("Deployment", replicas=0), 0),
        (workload("StatefulSet", replicas="3"), 3),
        (workload("ReplicaSet", replicas=2.0), 2),
        (workload("DaemonSet"), 1),
        (workload("Job", parallelism=4, completions=100), 4),
        (workload("CronJob", parallelism=4, completions=2), 2),
        (workload("Rollout", replicas=2), 2),
    ],
)
def test_workloads_make_their_replicas(manifest, count):
    pods = planned([{"kind": "Service", "spec": {"template": "x"}}, manifest])
    assert list(pods) == [f"w-{number}" for number in range(count)]
    assert len({cpu for each in cpus(pods).values() for cpu in each}) == count


SAVED = """\
# a comment
---
kind: Pod
metadata:
  name: 007
  annotations: {bayplan.dev/exclusive-cpus: true}
spec:
  initContainers:
  containers:
  - name: main
    resources:
      requests: {cpu: 2000m, memory: 1073741824}
      limits: {cpu: 2.0, memory: 1Gi}
status: {qosClass: Burstable}
---
"""
AS_DATA = pod("007", "2")


@pytest.mark.parametrize(
    "content",
    [
        SAVED.encode("utf-8-sig"),
        SAVED.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(AS_DATA, indent="\t"),
        json.dumps([AS_DATA]),
        json.dumps({"kind": "List", "items": [AS_DATA]}),
        json.dumps({"kind": "PodList", "items": [{k: AS_DATA[k] for k in ("metadata", "spec")}]}),
    ],
)
def test_manifests_are_read_as_people_save_them(content):
    assert cpus(planned(content)) == {"007": [1, 17]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1Gi", "1GB", ":13: memory: '1GB' is not a quantity"),
        ("2.0", "-2", ":13: cpu: -2 is negative"),
        ("2.0", "1", ":12: the request for cpu is above its limit, 1"),
        ("requests: {", "requests: {a.io/b: 1, ", ":12: a.io/b needs a limit, equal to its"),
        (
            "  initContainers",
            "  resources: {limits: {a.io/b: 1}}\n  initContainers",
            ":3: a.io/b is",
        ),
        ("limits", "limit", ":13: resources has requests, limits and claims, but no 'limit'"),
        ("{cpu: 2.0", "{cpus: 2.0", ":13: 'cpus' is not a resource"),
        ("      limits", "    limits", ":13: requests and limits belong under"),
        ("  - name", "    name", ":9: expected a list here"),
        ("kind: Pod", "kind: pod", ":3: the kind pod is spelled Pod"),
        ("kind: Pod", "kind: Job", ":3: this Job has no pod template"),
        ("kind: Pod", "kind: Pods", ":3: this Pods has containers as a Pod does; is its kind"),
        (SAVED, "kind: Secret", " holds no Pod or workload; found Secret"),
        ("resources:", "resouces:", ":11: there is no 'resouces' here; did you mean resources"),
        ("initContainers", "initcontainers", ":8: .* did you mean initContainers"),
        (SAVED, json.dumps(workload("Deployment", replica=3)), ":1: .* did you mean replicas"),
        ("kind: Pod", "", ":4: this is not a Kubernetes object"),
        ("initContainers:", "initContainers: [{name: main}]", ":3: this pod has two containers"),
        (SAVED, SAVED * 2, ":18: Pod 007 is also defined at"),
        (SAVED, "", " holds no Pod or workload; found nothing"),
        (SAVED, json.dumps(workload("Deployment", replicas=10**9)), ":1: .* limit of 5,000 pods"),
        (SAVED, json.dumps(workload("Deployment", replicas=-1)), ":1: '-1' must be a whole number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_manifest_is_refused_with_its_line(tmp_path, old, new, message):
    (tmp_path / "pods.yaml").write_text(SAVED.replace(old, new))
    with pytest.raises(ConfigError, match=f"pods.yaml{message}"):
        read_manifests([tmp_path / "pods.yaml"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reserved-cpus", "0,40-41"], "has no CPU 40-41; its online CPUs are 0-31"),
        (["--reserved-cpus", "first"], "'first' is not an id or a range"),
        (["--label", "pool"], "must be written KEY=VALUE"),
        (["--sysroot", "no-such-folder"], "try `--sysroot example`"),
    ],
)
def test_a_faulty_flag_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        planned([pod()], *options)


def test_a_sysroot_that_just_misses_is_put_right(tmp_path):
    (tmp_path / "capture/sys/devices/system/cpu").mkdir(parents=True)
    (tmp_path / "capture.tar").touch()
    for sysroot, advice in [
        (tmp_path, f"try `--sysroot {tmp_path}/capture`"),
        (tmp_path / "capture/sys", f"try `--sysroot {tmp_path}/capture`"),
        (tmp_path / "capture.tar", "unpack an archive first"),
    ]:
        with pytest.raises(ConfigError, match=advice):
            bayplan("topology", "--sysroot", sysroot)


def test_the_order_of_keys_changes_nothing():
    manifest = pod(limits={"hugepages-2Mi": "2Mi", "example.com/nic": 1, "example.com/gpu": 1})
    assert planned(json.dumps(manifest)) == planned(json.dumps(manifest, sort_keys=True))


def test_real_keys_are_not_taken_for_misspellings():
    job = workload("Job", completionMode="Indexed")
    spec = job["spec"]["template"]["spec"]
    spec |= {"ephemeralContainers": [], "restartPolicy": "Never"}
    spec["containers"][0] |= {"resizePolicy": [], "restartPolicyRules": []}
    assert cpus(planned([job])) == {"w-0": [1]}


def test_namesakes_are_told_apart_by_namespace():
    text = json.dumps([pod(), pod() | {"metadata": {"name": "p", "namespace": "other"}}])
    output = bayplan("plan", "-f", "-", "--sysroot", "example", stdin=text)
    assert "A default/p   B other/p" in output


@pytest.mark.parametrize(
    ("sizes", "boxes", "drawn"),
    [
        ([8, 8, 0, 0], 2, "NUMA nodes 2-3: no CPUs, memory or devices"),
        ([0, 8], 2, " none "),
        ([0], 1, " unknown "),
    ],
)
def test_nodes_without_memory_are_drawn_briefly(tmp_path, sizes, boxes, drawn):
    system = tmp_path / "sys/devices/system"
    (system / "cpu/cpu0").mkdir(parents=True)
    for id_, size in enumerate(sizes):
        (node := system / f"node/node{id_}").mkdir(parents=True)
        (node / "meminfo").write_text(f"Node {id_} MemTotal: {size << 20} kB")
    picture = bayplan("topology", "--sysroot", tmp_path)
    assert picture.count("╭") == boxes
    assert drawn in picture


def test_devices_run_out_and_a_refused_pod_takes_none():
    gpu = {"example.com/gpu": 1}
    pods = [pod("large", 99, gpu), pod("a", 2, gpu), pod("b", 2, gpu), pod("c", 2, gpu)]
    found = planned(pods, *INVENTORY)
    assert cpus(found) == {"large": [], "a": [8, 24], "b": [9, 25], "c": []}
    assert found["c"]["reason"] == "needs 1 of example.com/gpu; it has 0 free"
    assert "no inventory says where example.com/gpu is" in planned(pods)["a"]["flags"][0]


def test_claims_in_the_files_bring_their_devices(tmp_path):
    config = tmp_path / "inventory.yaml"
    config.write_text(INVENTORY[1].read_text().replace("    pci:", "    expose: dra\n    pci:"))
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.example.com", "count": 2}}
    spec = {"devices": {"requests": [request]}}
    uses = {"claims": [{"name": "c"}]}
    found = planned(
        [
            {"kind": "ResourceClaim", "metadata": {"name": "shared"}, "spec": spec},
            {"kind": "ResourceClaimTemplate", "metadata": {"name": "own"}, "spec": {"spec": spec}},
            pod("a", 2, **uses, resourceClaims=[{"name": "c", "resourceClaimName": "shared"}]),
            pod("b", 2, **uses, resourceClaims=[{"name": "c", "resourceClaimName": "shared"}]),
            pod("c", 2, **uses, resourceClaims=[{"name": "c", "resourceClaimTemplateName": "own"}]),
        ],
        *("--config", config),
    )
    assert cpus(found) == {"a": [8, 24], "b": [9, 25], "c": []}


def test_names_cannot_steer_the_terminal():
    text = json.dumps(pod("\x1b[2J[bold]x", 2))
    output = bayplan("plan", "-f", "-", "--sysroot", "example", "-o", "wide", stdin=text)
    assert "\x1b" not in output
    assert "[bold]x" in output


KEYS = st.sampled_from(
    "kind metadata name spec template containers resources limits cpu items replicas".split()  # noqa: SIM905
)
SCALARS = st.sampled_from([None, 2, -1, "1Gi", "Pod", "List", "Deployment", "CronJob", ""])
ANYTHING = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(ANYTHING, st.integers(0, 9))
def test_any_shape_gives_pods_or_a_clear_error(tmp_path_factory, junk, depth):
    path = ["manifest", "spec", "template", "spec", "containers", 0, "resources", "limits", "cpu"]
    holder = root = {"manifest": workload("Deployment")}
    for key in path[: min(depth, 8)]:
        holder = holder[key]
    holder[path[min(depth, 8)]] = junk
    file = tmp_path_factory.getbasetemp() / "fuzzed.json"
    file.write_text(json.dumps(root["manifest"]))
    try:
        outcome = read_manifests([file])
    except ConfigError as error:
        outcome = str(error)
    assert str(file) in outcome if isinstance(outcome, str) else all(m.name for m in outcome)
