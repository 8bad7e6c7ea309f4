"""Mode claims against a real API server. The test plays the scheduler, kubelet and the runtime."""

import asyncio
import json
import re
import uuid

import pytest

from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import PODS
from bayplan.orm.claims import driver
from testkit.evicting import eviction_rights
from testkit.fake_runtime import RefusedError, StartError
from testkit.orm_claims import (
    API,
    DRIVER,
    call,
    claims_node,
    guard_in_place,
    prepare,
    published,
    run,
    schedule,
    until_offered,
    user,
)
from testkit.orm_node import EVERY, container, write_sysfs
from testkit.processes import free_port
from testkit.waiting import eventually, stays_async

NODE_1 = {4, 5, 6, 7}


@pytest.fixture
async def node(short_tmp, kube, api_server):
    async with claims_node(short_tmp, kube, api_server) as node:
        yield node


async def test_under_full_pcpus_only_a_request_rounds_up_to_whole_cores(node):
    for cpu in EVERY:
        topology = node.folder / f"sys/devices/system/cpu/cpu{cpu}/topology"
        (topology / "core_id").write_text(str(cpu % 4 // 2))
        (topology / "thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}")
    node.configure("claims", cpuOptions=["full-pcpus-only"], reservedCpus="0")
    await node.start()
    await until_offered(node, 2, 4)
    policy = (await published(node))["numa-1"]["capacity"]["cpu"]["requestPolicy"]
    assert policy == {"default": "2", "validRange": {"min": "2", "step": "2"}}
    assert (await run(node, 0, 2))["main"].cpus == {2, 3}


async def test_a_claim_gives_its_cpus_and_memory_and_only_a_claim_does(node):
    await node.start()
    guaranteed = await node.run(2)
    pod = await schedule(node, user(cpu=3), container("helper"), cpus=(1, 3, {"memory": "64Mi"}))
    await prepare(node, pod)
    assert pod.claim["uid"] in node.checkpoint.read_text()
    main, helper = await pod.run("main"), await pod.run("helper")
    assert (len(main.cpus), main.cpus <= NODE_1, main.mems, main.quota) == (3, True, {1}, None)
    assert guaranteed["main"].cpus == helper.cpus == EVERY - main.cpus

    placed, offer = (await node.reported(pod)).containers[0], (await node.report()).numa_offers[1]
    assert [(c.claim, c.device, set(c.cpus)) for c in placed.claims] == [
        (pod.claim["name"], "numa-1", main.cpus)
    ]
    assert (offer.capacity["cpu"], dict(offer.claimed)) == (4, {"cpu": 3, "memory": 64 << 20})
    assert not await node.attention()

    await pod.stop_sandbox()
    assert not (await call(node, "NodeUnprepareResources", pod)).error
    await eventually(lambda: guaranteed["main"].cpus == EVERY)
    assert not (await call(node, "NodeUnprepareResources", pod)).error


async def test_containers_get_the_requests_that_they_name_across_numa_nodes(node):
    await node.start()
    init = [user("proxy", 1, "side", sidecar=True), user("setup", 2, "left")]
    pod = await schedule(
        node, user("main", 5, "left", "right"), init=init, side=(1, 1), left=(0, 2), right=(1, 3)
    )
    await prepare(node, pod)
    proxy, setup = (await pod.run("proxy")).cpus, (await pod.run("setup")).cpus
    await pod.stop("setup")
    main = await pod.run("main")
    assert (len(proxy), len(setup), setup < EVERY - NODE_1) == (1, 2, True)
    assert (main.cpus, main.mems) == (setup | NODE_1 - proxy, {0, 1})
    assert not await node.attention()


async def test_it_keeps_its_cpus_through_restarts_a_resize_and_a_reboot(node):
    await node.start()
    gap, pod = await run(node, 1, 1), await run(node, 1, 2)
    held = pod["main"].cpus
    await node.delete(gap)
    await pod.stop("main")
    assert (await pod.run("main")).cpus == held
    await pod.resize("main", cpu=3, memory="128Mi")
    await stays_async(lambda: (pod["main"].cpus, pod["main"].quota) == (held, None))

    await node.stop()
    await pod.stop_sandbox()
    await node.start()
    await pod.run_sandbox()
    assert (await (await prepare(node, pod)).run("main")).cpus == held


async def test_a_container_restarts_on_its_cpus_while_the_api_server_is_away(node, monkeypatch):
    await node.start()
    pod = await schedule(node, user("main"), init=[user("setup")], cpus=(1, 2))
    await prepare(node, pod)
    await pod.run("setup")
    await pod.stop("setup")
    held = (await pod.run("main")).cpus
    await node.stop()
    monkeypatch.setattr("bayplan.orm.service.LISTING_SECONDS", 0)
    config = json.loads(node.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
    (away := node.folder / "away").write_text(json.dumps(config))
    await node.start(kubeconfig=away)
    await guard_in_place(node)
    await pod.stop("main")
    assert (await pod.run("main")).cpus == held == {4, 5}
    write_sysfs(node.folder, online="0-4,6-7")
    await node.manager.update_allocated_resources()
    assert (pod["main"].cpus, node.manager.pods[pod.uid].placement("setup").cpus) == (
        {4, 6},
        (4, 6),
    )


@pytest.mark.parametrize("api", ["there", "away"])
async def test_a_damaged_checkpoint_moves_no_claims_container(node, api, monkeypatch):
    await node.start()
    gap = await run(node, 1, 1)
    containers = user("a", None, "both"), user("b", None, "both", "more")
    pod = await prepare(node, await schedule(node, *containers, both=(1, 1), more=(1, 1)))
    before = (await pod.run("a")).cpus, (await pod.run("b")).cpus
    waiting = await prepare(node, await schedule(node, user(cpu=2), cpus=(0, 2)))
    await node.delete(gap)
    await node.stop()
    node.checkpoint.write_text("{")

    async def fail(*_, **__):
        raise ApiError(503, "away")

    with monkeypatch.context() as patched:
        if api == "away":
            patched.setattr(KubeClient, "get", fail)
        await node.start()
        await guard_in_place(node)
        assert (pod["a"].cpus, pod["b"].cpus) == before
        assert bool(node.manager.pods[pod.uid].grants) == (api == "there")
        if api == "away":
            with pytest.raises(RefusedError, match="claims cannot be read"):
                await waiting.create("main")
    # Kubelet does not prepare a claim a second time.
    assert len((await waiting.run("main")).cpus - NODE_1) == 2
    assert (await run(node, 1, 2))["main"].cpus == NODE_1 - before[1]
    await node.manager.update_allocated_resources()
    assert (pod["a"].cpus, pod["b"].cpus) == before
    assert len(node.manager.pods[pod.uid].grants) == 2
    await until_offered(node, 3, 4)


async def test_prepare_checks_what_the_scheduler_counted_and_waits_for_a_leaver(node, monkeypatch):
    await node.start()
    first = await run(node, 1, 3)
    second = await schedule(node, user(cpu=2), cpus=(1, 2))
    with monkeypatch.context() as patched:
        patched.setattr(driver, "PREPARE_SECONDS", 0.5)
        with pytest.raises(RefusedError, match=r"request cpus: .*2 CPUs.*node 1.* 1 "):
            await prepare(node, second)
    assert (await node.attention())[0].startswith("pod-refused: claim")

    await node.force_delete(first)
    preparing = asyncio.create_task(prepare(node, second))
    await stays_async(lambda: not preparing.done(), during=0.3)
    await first.remove()
    assert len((await (await preparing).run("main")).cpus & NODE_1) == 2
    assert not await node.attention()


async def test_a_claim_serves_one_pod_at_a_time(node):
    await node.start()
    first = await run(node, 1, 2)
    second = await prepare(node, await schedule(node, user(cpu=2), shares=first))
    with pytest.raises(RefusedError, match=f"already gives its CPUs to pod {first.name}"):
        await second.create("main")
    await node.delete(first)
    assert len((await second.run("main")).cpus & NODE_1) == 2


async def test_the_guards_mount_or_another_pods_claim_proves_nothing(node):
    await node.start()
    holder = await run(node, 1, 2)
    entry = {"name": "own", "resourceClaimName": holder.claim["name"]}
    for pod, complaint in [
        (await node.add(container(cpu=2)), "has no claim"),
        (await node.add(user(cpu=2), resourceClaims=[entry]), "not reserved for this pod"),
    ]:
        pod.cdi_names = holder.cdi_names
        with pytest.raises(RefusedError, match=complaint):
            await pod.create("main")


async def test_a_claims_container_never_starts_unpinned(node, monkeypatch):
    await node.start()
    pod = await run(node, 1, 2)
    held, [spec] = pod["main"].cpus, node.runtime.cdi_root.glob("*.json")
    content = spec.read_bytes()
    await pod.stop("main")
    with monkeypatch.context() as patched:
        patched.setattr("bayplan.orm.decide.admission.still_holds", lambda *_, **__: 1 / 0)
        with pytest.raises(RefusedError, match="could not pin"):
            await pod.create("main")

    await node.stop()
    with pytest.raises(RefusedError, match=r"unresolvable CDI devices.*waits-for-bayplan-orm"):
        await pod.create("main")
    spec.write_bytes(content)  # As while the ORM hangs.
    with pytest.raises(StartError, match="bayplan-orm-did-not-pin"):
        await pod.run("main")

    await node.start()
    assert (await pod.run("main")).cpus == held


async def test_no_cpu_is_promised_twice_while_the_mode_changes(node):
    node.configure("all")
    await node.start()
    earlier = await node.run(2)
    assert not (node.kubelet.layout.plugins / DRIVER).exists()
    node.configure("claims")
    await until_offered(node, 1, 4)
    claimer = await run(node, 1, 3)
    allocated = await schedule(node, user(cpu=1), container("other", 1), cpus=(0, 1))
    await until_offered(node, 1, 4)
    await node.delete(earlier)
    await until_offered(node, 3, 4)

    node.configure("all")
    await until_offered(node)
    await node.restart()
    await prepare(node, allocated)
    main, other = await allocated.run("main"), await allocated.run("other")
    later = await node.run(3)
    assert (len(main.cpus), other.cpus) == (1, {0})
    assert later["main"].cpus == EVERY - {0} - main.cpus - claimer["main"].cpus


async def test_a_grant_leaves_an_offline_cpu_at_once_and_a_reserved_one_at_its_next_start(node):
    await node.start()
    pod = await run(node, 1, 2)
    assert pod["main"].cpus == {4, 5}
    write_sysfs(node.folder, online="0-4,6-7")
    await node.manager.update_allocated_resources()
    assert pod["main"].cpus == {4, 6}
    node.configure("claims", reservedCpus="0,4")
    await node.restart()
    await guard_in_place(node)
    assert pod["main"].cpus == {4, 6}
    await pod.stop("main")
    assert (await pod.run("main")).cpus == {6, 7}


async def test_a_claim_that_was_allocated_before_more_was_reserved_is_honoured(node, monkeypatch):
    monkeypatch.setattr(driver, "PREPARE_SECONDS", 0.2)
    await node.start()
    await until_offered(node, 3, 4)
    holder = await run(node, 1, 1)
    allocated = await schedule(node, user(cpu=2), cpus=(1, 2, {"memory": "4Gi"}))
    reserved = [{"numaNode": 1, "limits": {"memory": "6Gi"}}]
    node.configure("claims", reservedCpus="0,5,6", reservedMemory=reserved)
    await node.restart()
    await until_offered(node, 3, 2)
    main = await (await prepare(node, allocated)).run("main")
    assert (holder["main"].cpus, main.cpus) == ({4}, {5, 7})
    assert "now reserved" in "".join((await node.reported(allocated)).flags)

    # What was never on offer is never given, and nor is a reserved CPU while a pod makes room.
    with pytest.raises(RefusedError, match="4 CPUs on NUMA node 0"):
        await prepare(node, await schedule(node, user(cpu=4), cpus=(0, 4)))
    await node.force_delete(holder)
    successor = await schedule(node, user(cpu=1), cpus=(1, 1))
    with pytest.raises(RefusedError, match="1 CPU on NUMA node 1"):
        await prepare(node, successor)
    await holder.remove()
    assert (await (await prepare(node, successor)).run("main")).cpus == {4}


async def test_huge_pages_that_a_spanning_claim_could_take_are_not_promised_again(
    node, monkeypatch
):
    monkeypatch.setattr(driver, "PREPARE_SECONDS", 0.2)
    for id_ in (0, 1):
        pages = node.folder / f"sys/devices/system/node/node{id_}/hugepages/hugepages-1048576kB"
        pages.mkdir(parents=True)
        (pages / "nr_hugepages").write_text("3")
    await node.start()
    one, two = {"hugepages_1Gi": "1Gi"}, {"hugepages_1Gi": "2Gi"}
    await prepare(node, await schedule(node, user(), left=(0, 1, one), right=(1, 1, one)))
    with pytest.raises(RefusedError, match=r"confined there need 2Gi.* could take 2Gi"):
        await prepare(node, await schedule(node, user(), cpus=(0, 1, two)))
    offer = node.manager.report().numa_offers[0]
    assert offer.capacity["hugepages-1Gi"] - offer.claimed["hugepages-1Gi"] == 1 << 30
    await prepare(node, await schedule(node, user(), cpus=(0, 1, one)))


POD_LEVEL = {"requests": {"cpu": "2", "memory": "1Gi"}}


@pytest.mark.parametrize(
    ("containers", "resources", "complaint"),
    [
        ([user()], POD_LEVEL, ""),
        ([user(), container("big", 4)], None, "claims cpu 2 but requests 0, .* write cpu: 2"),
        ([user(cpu=2, memory="32Mi")], None, "claims memory 64Mi but requests 32Mi"),
        ([user("a", 1), user("b", 1)], None, "containers a and b share CPUs 4-5"),
    ],
)
async def test_a_pod_that_is_written_wrongly_runs_and_is_flagged(
    node, containers, resources, complaint
):
    await node.start()
    pod = await schedule(node, *containers, resources=resources, cpus=(1, 2, {"memory": "64Mi"}))
    assert (await (await prepare(node, pod)).run(containers[0]["name"])).cpus == {4, 5}
    items = await node.attention()
    assert bool(items) == bool(complaint)
    assert not complaint or re.search(f"^pod-misconfigured: .*{complaint}", items[0])


@pytest.mark.parametrize("numa_node", [0, 1])
@pytest.mark.parametrize("nic_on", [1, 2], ids=["with CPUs", "without CPUs, and nearest to 1"])
async def test_a_claim_without_the_constraint_is_flagged_if_its_device_is_far(
    node, numa_node, nic_on
):
    nodes = node.folder / "sys/devices/system/node"
    (nodes / "node2").mkdir()
    (nodes / "node2/cpulist").write_text("\n")
    (nodes / "node2/meminfo").write_text("Node 2 MemTotal: 1048576 kB\n")
    for number, distances in enumerate(["10 20 40", "20 10 30", "40 30 10"]):
        (nodes / f"node{number}/distance").write_text(distances)
    nic = {"name": "nic", "attributes": {"dra.net/numaNode": {"int": nic_on}}}
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "dra.net", "nodeName": node.name, "pool": pool, "devices": [nic]}
    await node.kube.create(API.slices, {"metadata": {"name": node.name}, "spec": spec})
    await node.start()
    device = {"driver": "dra.net", "device": "nic"}
    pod = await prepare(node, await schedule(node, user(cpu=1), cpus=(numa_node, 1), nic=device))
    assert (await node.reported(pod)).containers[0].misaligned == (numa_node == 0)
    assert [item[:14] for item in await node.attention()] == ["pod-misaligned"] * (numa_node == 0)


async def test_cpus_claimed_while_the_last_are_being_given_back_return_too(node, monkeypatch):
    await node.start()
    shared, last = await node.run(), await run(node, 0, 1)
    late = await schedule(node, user(cpu=2), cpus=(1, 2))
    node.configure("observe")
    await eventually(lambda: node.manager.report().mode == "observe")
    enforcer, prepared = node.manager._engine.enforcer, asyncio.Event()
    enforce_all = enforcer.enforce_all

    async def overtaken():
        is_last_pass = not node.manager.pods
        await enforce_all()
        if is_last_pass and not prepared.is_set():
            await prepare(node, late)
            prepared.set()

    monkeypatch.setattr(enforcer, "enforce_all", overtaken)
    await node.delete(last)
    await prepared.wait()
    await late.run("main")
    await eventually(lambda: shared["main"].cpus == EVERY - {4, 5})
    await node.delete(late)
    await eventually(lambda: shared["main"].cpus == EVERY)


async def test_a_refused_pod_is_evicted_only_if_the_inventory_says_so(node, api_server):
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "controller": True}

    def owned():
        return {"ownerReferences": [owner | {"uid": str(uuid.uuid4())}]}

    async def evicted(pod):
        found = await node.kube.get(PODS, pod.name, Json, namespace=pod.spec.metadata.namespace)
        return "deletionTimestamp" in found["metadata"]

    async def all_stay(*pods):
        return not any([await evicted(pod) for pod in pods])

    async def one_is_blocked():
        return sum(item.startswith("eviction-blocked") for item in await node.attention()) == 1

    api_server.apply(eviction_rights())
    try:
        node.configure("all")
        await node.start()
        spared = await node.run(20, namespace="kube-system", metadata=owned())
        bare, replica = [await node.add(container(cpu=20), metadata=m) for m in (None, owned())]
        for pod in (bare, replica):
            with pytest.raises(RefusedError):
                await pod.create("main")
        await stays_async(lambda: all_stay(spared, bare, replica), during=0.5)

        node.configure("all", onRefusal={"action": "evict", "after": "0s"})
        await eventually(lambda: evicted(replica), within=30)
        await stays_async(lambda: all_stay(spared, bare), during=0.5)
        await eventually(one_is_blocked)
    finally:
        api_server.kubectl("delete", "clusterrolebinding", "bayplan-eviction")
