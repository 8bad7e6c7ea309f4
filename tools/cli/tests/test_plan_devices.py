"""`bayplan plan` with devices on both sockets, by limits and by claims."""

import json

import pytest

from testkit.aligned import CPUS, VF, inventory, unpack_machine
from testkit.devices import inventory_text
from testkit.workloads import (
    claim_template,
    claiming,
    cpus,
    invoke,
    planned,
    pod,
    replicated,
    request,
)

NUMA_NODE = "resource.kubernetes.io/numaNode"
ALIGNED = claim_template(
    "aligned",
    request("cpus", CPUS, cpu=4, memory="1Gi"),
    request("vf", "vf.example.com"),
    constraints=[{"matchAttribute": NUMA_NODE}],
)


@pytest.fixture(scope="module")
def machine(shared_data, tmp_path_factory):
    """10 free CPUs and 4 VFs on NUMA node 0; 12 and 4 on node 1."""
    return unpack_machine(shared_data, tmp_path_factory.mktemp("machine"))


@pytest.fixture
def plan(machine, tmp_path):
    def run(*manifests, expose="dra", **placement):
        (config := tmp_path / "inventory.yaml").write_text(inventory(placement, expose=expose))
        return planned(manifests, "--config", config, sysroot=machine)

    return run


def nodes(found):
    """For each admitted pod: the NUMA nodes of its memory, and of its devices."""
    containers = (each["containers"][-1] for each in found.values() if each["admitted"])
    return [(c["memory_nodes"], [d["numa_node"] for d in c["devices"]]) for c in containers]


def test_five_pods_of_four_cpus_and_a_vf_fit_as_the_device_plugin_would_choose(plan):
    pods = replicated(6, pod(cpu=4, limits={VF: 1}))
    found = plan(pods, expose="device-plugin", topologyPolicy="single-numa-node")
    assert nodes(found) == [([node], [node]) for node in (1, 0, 1, 0, 1)]


def test_a_refusal_names_a_free_device_on_the_other_socket(plan, machine):
    found = plan(pod(cpu=12, limits={VF: 1}), topologyPolicy="single-numa-node")
    advice = found["p"]["would_fit"][0]
    assert advice == f"{VF} 0000:05:10.1 on NUMA node 1, instead of the one on node 0"
    assert (machine / "sys/bus/pci/devices/0000:05:10.1/numa_node").read_text().strip() == "1"


def test_an_init_containers_device_goes_to_the_container_after_it(plan):
    init = {"name": "init", "resources": {"limits": {VF: 8}}}
    found = plan(pod("a", 1, {VF: 1}, initContainers=[init]), pod("b", 1, {VF: 1}))
    before, after = (each["devices"] for each in found["a"]["containers"])
    assert after[0] in before
    assert found["b"]["reason"] == f"needs 1 of {VF}; it has 0 free"


def test_claims_align_five_pods_and_give_the_figures_for_the_sixth(plan):
    found = plan(
        ALIGNED, replicated(6, claiming("p", "aligned", 4)), pod("plain", 2), mode="claims"
    )
    assert nodes(found)[:5] == [([node], [node]) for node in (0, 0, 1, 1, 1)]
    assert len({cpu for each in cpus(found).values() for cpu in each}) == 20
    assert found["p-5"]["reason"] == "needs 4 of cpu; it has 2 free"
    assert (found["plain"]["admitted"], cpus(found)["plain"]) == (True, [])
    assert not found["p-0"]["flags"]


def test_a_claim_rounds_up_to_cores_spans_nodes_and_has_huge_pages(plan):
    halves = [request(name, CPUS, cpu=3, hugepages_2Mi="1Gi") for name in "ab"]
    wide = claim_template("wide", *halves, constraints=[{"distinctAttribute": NUMA_NODE}])
    pods = replicated(2, claiming("p", "wide", 6))
    found = plan(wide, pods, mode="claims", cpuOptions=["full-pcpus-only"])
    assert (len(cpus(found)["p-0"]), nodes(found)) == (8, [([0, 1], [])])
    assert "claims 8 CPUs but requests fewer" in found["p-0"]["flags"][0]
    assert "needs 1Gi of hugepages-2Mi; it has 0 free" in found["p-1"]["reason"]


def test_containers_get_the_requests_that_they_name_and_a_later_choice_serves(plan):
    choices = [
        {"name": "many", "deviceClassName": "vf.example.com", "count": 9},
        {"name": "two", "deviceClassName": "vf.example.com", "count": 2},
    ]
    template = claim_template(
        "t", request("cpus", CPUS, cpu=2), {"name": "vf", "firstAvailable": choices}
    )
    manifest = claiming("p", "t", 2)
    manifest["spec"]["containers"] += [
        {"name": name, "resources": {"claims": [{"name": "own", "request": name}]}}
        for name in ("cpus", "vf")
    ]
    both, only_cpus, only_vf = plan(template, manifest, mode="claims")["p"]["containers"]
    assert (len(both["cpus"]), len(both["devices"])) == (2, 2)
    assert (only_cpus["cpus"], only_cpus["devices"]) == (both["cpus"], [])
    assert (only_vf["cpus"], only_vf["devices"]) == ([], both["devices"])


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        (pod(), ""),
        (pod(cpu=99), "bayplan: refused: p\n"),
        (pod(limits={"example.com/gpo": 1}), "bayplan: unknown: example.com/gpo\n"),
        (claiming("p", "absent"), "bayplan: unknown: absent\n"),
    ],
)
def test_strict_fails_on_a_refusal_or_an_unknown_resource(manifest, complaint):
    command = "plan", "-f", "-", "--sysroot", "example"
    done = invoke(*command, "--strict", stdin=json.dumps(manifest))
    assert (done.exit_code, done.stderr) == (int(bool(complaint)), complaint)
    assert invoke(*command, stdin=json.dumps(manifest)).exit_code == 0


def test_shares_fill_one_card_and_leave_the_other_whole(tmp_path):
    gpu = {"name": "example.com/gpu", "expose": "dra", "pci": {"vendor": "fff0", "class": "12"}}
    gpu |= {"shares": ["10Gi", "40Gi"], "memory": "80Gi"}
    head = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory"}
    (config := tmp_path / "inventory.yaml").write_text(json.dumps(head | {"resources": [gpu]}))
    sizes = {"a": "gpu-40gi", "b": "gpu-40gi", "c": "gpu", "d": "gpu-10gi"}
    pods = [pod(name, limits={f"example.com/{size}": 1}) for name, size in sizes.items()]
    found = planned(pods, "--config", config)
    a, b, c = (found[name]["containers"][0]["devices"][0]["id"] for name in "abc")
    assert a == b != c
    assert found["d"]["reason"] == "needs 1 of example.com/gpu-10gi; it has 0 free"


def test_shares_and_groups_draw_on_the_same_cards(machine, tmp_path):
    (config := tmp_path / "inventory.yaml").write_text(
        inventory_text(
            "name: a.io/gpu, expose: dra, count: 3, memory: 79Gi, shares: [20Gi]",
            "name: a.io/two, expose: dra, together: [a.io/gpu, a.io/gpu]",
        )
    )
    pods = [pod("two", limits={"a.io/two": 1}), replicated(4, pod(limits={"a.io/gpu-20gi": 1}))]
    found = planned(pods, "--config", config, sysroot=machine)
    assert [each["admitted"] for each in found.values()] == [True] * 4 + [False]


def test_the_picture_marks_the_cards_that_shares_and_groups_take(tmp_path):
    long = "N" * 32  # Two such ids are more than an attribute holds.
    (config := tmp_path / "inventory.yaml").write_text(
        inventory_text(
            "name: a.io/gpu, expose: dra, count: {number: 2, prefix: G}, memory: 9Gi, shares: 4Gi",
            f"name: a.io/nic, expose: dra, count: {{number: 2, prefix: {long}}}",
            "name: a.io/all, expose: dra, together: [a.io/gpu, a.io/nic, a.io/nic]",
        )
    )
    pods = pod("a", limits={"a.io/gpu-4gi": 2}), pod("b", limits={"a.io/all": 1})
    command = "plan", "-f", "-", "--sysroot", "example", "--config", config
    shown = invoke(*command, stdin="\n".join(map(json.dumps, pods))).stdout
    assert all(each in shown for each in ("G-0:A ", "G-1:B ", "N-0:B", "N-1:B", "G-0 x2"))
