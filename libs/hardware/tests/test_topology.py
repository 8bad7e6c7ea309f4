import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.errors import ConfigError
from bayplan.hardware.topology import read_machine
from bayplan.hardware.topology_report import machine_message
from testkit.machines import CAPTURES, GI, unpack_capture

CPU, NODE = "sys/devices/system/cpu", "sys/devices/system/node"


@pytest.fixture(scope="module")
def captures(shared_data, tmp_path_factory):
    unpacked = (
        (name, *unpack_capture(shared_data, name, tmp_path_factory.mktemp(name)))
        for name in CAPTURES
    )
    return {name: (read_machine(root), expected) for name, root, expected in unpacked}


def machine_of(root, files, cpus=4):
    for id_ in range(cpus):
        (root / CPU / f"cpu{id_}").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(
            content if isinstance(content, bytes) else f"{content}\n".encode()
        )
    return read_machine(root)


def test_no_capture_is_left_out(shared_data):
    archives = (shared_data / "machines").glob("*.tar.*")
    assert {archive.name.split(".")[0] for archive in archives} == set(CAPTURES)


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_gives_the_figures_of_lscpu(captures, name):
    machine, expected = captures[name]
    assert machine.cpu_ids == parse_cpulist(expected["online_cpus"])
    assert list(machine.cores.values()) == list(map(parse_cpulist, expected["core_cpus"]))
    assert list(machine.sockets.values()) == list(map(parse_cpulist, expected["socket_cpus"]))
    assert len(machine.l3_caches.keys() - {None}) == (expected["l3_caches"] or 0)
    assert {n.id: machine.node_cpus.get(n.id, set()) for n in machine.numa_nodes} == {
        int(id_): parse_cpulist(cpus) for id_, cpus in expected["numa_nodes"].items()
    }
    assert machine.node_cpus.get(None, set()) == parse_cpulist(expected["cpus_without_node"])
    for node in machine.numa_nodes:
        assert node.memory_bytes > GI
        assert node.distances[node.id] == 10
        assert len(node.distances) == expected["numa_node_count"]
    efficiency = {cpu.id for cpu in machine.cpus if cpu.efficiency}
    assert efficiency == (set(range(12, 20)) if "hybrid" in name else set())


def test_sparse_node_ids_are_kept_and_distances_follow_by_position(captures):
    node = captures["amd-sparse-nodes"][0].numa_nodes[1]
    assert node.distances == {0: 16, 1: 10, 2: 22, 33: 16, 34: 16, 45: 22, 72: 22, 73: 16}


def test_offline_and_isolated_cpus_are_told_apart(captures):
    assert captures["offline-cpu0-node0"][0].offline_cpus == parse_cpulist("0-3,21-23")
    cpus = captures["intel-cpuless-memory"][0].cpus
    assert {cpu.id for cpu in cpus if cpu.isolated} == parse_cpulist("4-7,60-63")


def test_the_report_tells_no_node_from_node_0(captures):
    message = machine_message(captures["offline-cpu0-node0"][0])
    assert [cpu.HasField("numa_node") for cpu in message.cpus[:2]] == [False, True]
    assert message.numa_nodes[0].memory_capacity["memory"] == 64 * GI
    assert list(message.offline_cpus) == [0, 1, 2, 3, 21, 22, 23]
    assert "E5-2680" in message.cpu_model


def test_a_kernel_without_numa_has_one_node(tmp_path):
    machine = machine_of(
        tmp_path,
        {
            f"{CPU}/cpu1/online": 1,
            f"{CPU}/cpu2/online": 0,
            "proc/meminfo": "MemTotal:        8388608 kB",
            "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": 512,
            "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages": 2,
            "sys/kernel/mm/hugepages/hugepages-64kB/nr_hugepages": 0,
        },
    )
    [node] = machine.numa_nodes
    assert machine.node_cpus == {0: {0, 1, 3}}
    assert len(machine.cores) == 3
    assert (node.memory_bytes, node.distances) == (8 * GI, {0: 10})
    assert node.huge_pages == {"hugepages-2Mi": GI, "hugepages-1Gi": 2 * GI}


def test_a_container_that_shows_only_the_list_of_cpus_has_them(tmp_path):
    machine = machine_of(tmp_path, {f"{CPU}/online": "0-2", f"{CPU}/isolated": "(null)"}, cpus=0)
    assert machine.node_cpus == {0: {0, 1, 2}}
    assert len(machine.cores) == 3


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([f"{NODE}/node{n // 2}/cpu{n}" for n in range(4)], {0: {0, 1}, 1: {2, 3}}),
        ([f"{CPU}/cpu{n}/node{n % 2}" for n in range(4)], {0: {0, 2}, 1: {1, 3}}),
        ([], {0: {0, 1, 2, 3}}),
    ],
)
def test_nodes_that_list_no_cpus_are_matched_by_links(tmp_path, files, expected):
    names = [*files, f"{NODE}/node0/meminfo", f"{NODE}/node1/meminfo"]
    assert machine_of(tmp_path, dict.fromkeys(names, "")).node_cpus == expected


def test_emulated_nodes_that_share_cpus_are_known_as_such(tmp_path, captures):
    machine = machine_of(tmp_path, {f"{NODE}/node{n}/cpulist": "0-3" for n in range(8)})
    assert (machine.nodes_share_cpus, machine.node_cpus) == (True, {0: {0, 1, 2, 3}})
    assert not any(machine.nodes_share_cpus for machine, _ in captures.values())


def test_an_arm_processors_maker_is_named(captures):
    assert captures["arm-kunpeng-920"][0].cpu_vendor == "HiSilicon"


def test_core_ids_that_repeat_across_sockets_are_different_cores(tmp_path):
    files = {f"{CPU}/cpu{id_}/topology/physical_package_id": id_ % 2 for id_ in range(4)}
    files |= {f"{CPU}/cpu{id_}/topology/core_id": 0 for id_ in range(4)}
    assert list(machine_of(tmp_path, files).cores.values()) == [{0, 2}, {1, 3}]


@pytest.mark.parametrize(
    ("files", "slower"),
    [
        ({"sys/devices/cpu_core/cpus": "0-1"}, {2, 3}),
        ({f"{CPU}/cpu{n}/cpu_capacity": c for n, c in enumerate([446, 871, 1024, 1024])}, {0}),
        ({f"{CPU}/cpu{n}/cpufreq/cpuinfo_max_freq": 5000 + 100 * n for n in range(4)}, set()),
    ],
)
def test_efficiency_cores_are_found_but_not_imagined(tmp_path, files, slower):
    assert {cpu.id for cpu in machine_of(tmp_path, files).cpus if cpu.efficiency} == slower


def test_a_folder_that_is_no_sysroot_is_named(tmp_path):
    with pytest.raises(ConfigError, match=f"no online CPUs under {tmp_path}"):
        read_machine(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "fault"),
    [
        ("cpulist", "3-1", "the range 3-1 runs backwards"),
        ("distance", "10 x", "'10 x' is not a row"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, content, fault):
    with pytest.raises(ConfigError, match=f"node0/{file}: {fault}"):
        machine_of(tmp_path, {f"{NODE}/node0/{file}": content})


FUZZED = [
    *(f"{CPU}/{name}" for name in ("online", "isolated", "cpu0/topology/thread_siblings")),
    *(f"{NODE}/node0/{name}" for name in ("cpumap", "distance", "meminfo")),
    f"{NODE}/node0/hugepages/hugepages-2048kB/nr_hugepages",
]
CONTENT = st.binary(max_size=12) | st.text("0123456789af-, \n", max_size=12)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(FUZZED), CONTENT, max_size=3))
def test_any_content_gives_a_machine_or_a_clear_error(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("fuzz")
    try:
        outcome = machine_of(root, files)
    except ConfigError as error:
        outcome = str(error)
    assert str(root) in outcome if isinstance(outcome, str) else machine_message(outcome).cpus
