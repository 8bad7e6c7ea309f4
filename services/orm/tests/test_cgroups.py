"""What the cgroup tree makes of layouts beyond those that the fake runtime builds."""

import pytest

from bayplan.orm.enforce import cgroups
from bayplan.orm.enforce.cgroups import CgroupTree
from testkit.fake_runtime import FakeCgroups
from testkit.orm_node import orm_node

UID, ID = "0a1b2c3d-0000-4000-8000-00000000000f", "c" * 64
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SYSTEMD = f"kubepods.slice/kubepods-burstable.slice/{SLICE}"
PLAIN = f"kubepods/pod{UID}"


def tree_with(root, *paths, version=2):
    fake = FakeCgroups(root, cpus="0-7", mems="0-1", version=version)
    for path in paths:
        fake.make(path, cpus="0-3")
    return fake, CgroupTree(root)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("pod", "container", "uid"),
    [
        (SYSTEMD, f"crio-{ID}.scope", UID),
        (PLAIN, f"crio-{ID}", UID),
        (f"custom/root/{PLAIN}", ID, UID),
        (f"kubelet.slice/kubelet-kubepods.slice/kubelet-{SLICE}", f"docker-{ID}.scope", UID),
        (f"kubepods/besteffort/pod{'5' * 32}", ID, "5" * 32),  # A static pod.
    ],
)
def test_a_container_is_found_by_name_wherever_it_is(tmp_path, version, pod, container, uid):
    others = [f"{pod}/crio-conmon-{ID}.scope", f"system.slice/docker-{'d' * 64}.scope"]
    inner_cluster = f"{pod}/{container}/kubepods/pod{'e' * 32}/{'f' * 64}"
    _, tree = tree_with(tmp_path, f"{pod}/{container}", inner_cluster, *others, version=version)
    [(found_uid, found)] = tree.scan().items()
    assert (found_uid, found.path) == (uid, f"/{pod}")
    assert [(each.id, each.cpus) for each in found.containers] == [(ID, {0, 1, 2, 3})]


def test_one_pod_is_found_from_the_slice_that_the_runtime_names(tmp_path):
    _, tree = tree_with(tmp_path, f"{SYSTEMD}/cri-containerd-{ID}.scope")
    assert tree.scan_pod(SLICE, UID) == tree.scan_pod(f"/{SYSTEMD}", UID) == tree.scan()[UID]
    assert tree.scan_pod("/elsewhere", UID) is None


@pytest.mark.parametrize(
    ("new", "narrow"), [({4, 5}, {4, 5}), ({0, 1}, {1}), ({0, 1, 2, 3, 4}, {1, 2})]
)
def test_on_v1_nested_cgroups_move_too_and_never_leave_their_parent(
    tmp_path, monkeypatch, new, narrow
):
    top = f"{PLAIN}/{ID}"
    fake, tree = tree_with(tmp_path, top, f"{top}/whole", f"{top}/narrow", version=1)
    fake.set(f"{top}/narrow", "cpus", "1-2")
    write = cgroups._write

    def as_the_kernel_insists(file, text):
        write(file, text)
        assert held("/whole") | held("/narrow") <= held("")

    def held(below):
        return fake.get(top + below, "cpus")

    monkeypatch.setattr(cgroups, "_write", as_the_kernel_insists)
    tree.confine(tree.scan()[UID].containers[0], frozenset(new), frozenset())
    assert (held(""), held("/whole"), held("/narrow")) == (new, new, narrow)


def test_cpus_are_put_back_if_memory_nodes_cannot_be_set(tmp_path):
    fake, tree = tree_with(tmp_path, path := f"{PLAIN}/{ID}")
    [container] = tree.scan()[UID].containers
    (tmp_path / path / "cpuset.mems").unlink()
    with pytest.raises(FileNotFoundError):
        tree.confine(container, frozenset({7}), frozenset({1}))
    assert fake.get(path, "cpus") == {0, 1, 2, 3}


async def test_cpus_that_kubelets_own_cgroup_lacks_are_never_given_out(lone_node):
    lone_node.cgroups.make("kubepods.slice")
    lone_node.cgroups.set("kubepods.slice", "cpus.effective", "4-7")
    await lone_node.start()
    pod = await lone_node.run(3)
    assert (pod["main"].cpus, pod.pause.cpus) == ({5, 6, 7}, {4})


async def test_on_v1_a_node_without_memory_makes_no_container_look_pinned(short_tmp):
    async with orm_node(short_tmp, version=1, driver="cgroupfs") as node:
        (short_tmp / "sys/devices/system/node/node1/meminfo").write_text("Node 1 MemTotal: 0 kB")
        node.cgroups.all["mems"] = "0"
        node.cgroups.make("")
        node.configure("annotated")
        await node.start()
        asking = await node.run(1, metadata={"annotations": {"bayplan.dev/exclusive-cpus": "true"}})
        await node.run("500m")
        await node.manager.update_allocated_resources()
        assert node.manager.pods.keys() == {asking.uid}
