import asyncio

import pytest

from bayplan.common.aio.tasks import Supervisor
from bayplan.node.containers import live
from bayplan.node.containers.cgroups import Cgroups, Container
from bayplan.node.containers.live import NodeContainers
from testkit.cgroups import FakeCgroups

UID = "0a1b2c3d-1111-2222-3333-444455556666"
ID, OTHER = "a" * 64, "b" * 64
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SYSTEMD = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
PATHS = [
    f"/kubepods/pod{UID}/{ID}",
    f"/kubepods/besteffort/pod{UID}/crio-{ID}",
    f"{SYSTEMD}/cri-containerd-{ID}.scope",
    f"{SYSTEMD}/crio-{ID}.scope",
    f"/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("path", PATHS)
def test_a_container_is_found_in_every_layout(tmp_path, path, version):
    top = tmp_path / "cpuset" if version == 1 else tmp_path
    for folder in (
        f"{path}/container",
        f"{path}/kubepods/pod{UID.replace('0a', 'ff')}/{OTHER}",
        f"{SYSTEMD}/crio-conmon-{OTHER}.scope",
        f"/system.slice/docker-{OTHER}.scope",
    ):
        (top / folder[1:]).mkdir(parents=True)
    if version == 2:
        (tmp_path / "cgroup.controllers").touch()
    cgroups, container = Cgroups(tmp_path), Container(ID, UID, path)
    assert {uid: pod.containers for uid, pod in cgroups.list().pods.items()} == {
        UID: {ID: container}
    }

    assert cgroups.is_populated(container)
    file = f"pids{path}/pids.current" if version == 1 else f"{path[1:]}/cgroup.events"
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    for count in (1, 0):
        (tmp_path / file).write_text(f"{count}\n" if version == 1 else f"populated {count}\n")
        assert cgroups.is_populated(container) == bool(count)


def test_a_tree_without_kubelet_says_nothing(tmp_path):
    (tmp_path / "cpuset/system.slice").mkdir(parents=True)
    containers = NodeContainers(tmp_path)
    assert containers.refresh() is None
    (tmp_path / "cpuset/kubepods").mkdir()
    assert containers.refresh().pods == {}


async def test_containers_are_followed_without_the_poll(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "BACKSTOP_SECONDS", 3600)
    kernel = FakeCgroups(tmp_path)
    containers = NodeContainers(kernel.root)

    def ids():
        return {each.id for each in containers.running(UID)}

    async with Supervisor() as tasks, asyncio.timeout(30):
        tasks.start("containers", containers.run)
        await containers.listing.until(bool)
        for _ in range(2):
            started = kernel.start(UID)
            await containers.listing.until(lambda _, id_=started: id_ in ids())
            kernel.stop(started)
            await containers.listing.until(lambda _, id_=started: id_ not in ids())
