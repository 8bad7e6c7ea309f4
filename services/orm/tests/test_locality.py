"""A container's devices draw its CPUs and memory to their node. Left alone, it goes on node 0."""

import asyncio
import json
import uuid

import pytest

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.resources import Resource
from bayplan.node.claims import claim_names
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.fake_pod_resources import devices, listed_pod
from testkit.fake_runtime import RefusedError
from testkit.orm_node import container
from testkit.waiting import eventually

GPU, DRIVER = "example.com/gpu", "gpu.example.com"
SLICES = Resource("resource.k8s.io", "v1", "resourceslices")
CLAIMS = Resource("resource.k8s.io", "v1", "resourceclaims")


async def with_gpus(node, *numa_nodes, **pod_fields):
    pod = await node.add(container("main", 2, gpu=len(numa_nodes)), **pod_fields)
    held = [devices(GPU, f"gpu{number}", numa=numa) for number, numa in enumerate(numa_nodes)]
    node.kubelet.pods.append(listed_pod(pod.name, *held))
    return pod


async def home(pod, name="main"):
    started = await pod.run(name)
    assert {cpu // 4 for cpu in started.cpus} == started.mems
    return started.mems


def write_checkpoint(node, pod, name):
    entry = {"PodUID": pod.uid, "ContainerName": name, "ResourceName": GPU}
    content = {"Data": {"PodDeviceEntries": [entry | {"DeviceIDs": {"1": ["gpu0"]}}]}}
    node.kubelet.layout.device_checkpoint.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("numa", "provider", "expected"), [(1, "kubelet", 1), (None, "kubelet", 0), (1, "none", 0)]
)
async def test_any_device_plugins_device_is_followed(node, numa, provider, expected):
    node.configure(topologyPolicy="single-numa-node")
    await node.start(devices_provider=provider)
    pod = await with_gpus(node, numa)
    assert await home(pod) == {expected}
    unknown = f"the NUMA node of container main's {GPU} is unknown, so it may be far away"
    assert (await node.reported(pod)).flags == [unknown] * (numa is None)
    assert bool(node.kubelet.calls.keys() & {"Get", "List"}) == (provider == "kubelet")


async def test_a_pod_with_no_devices_costs_kubelet_no_call(node):
    await node.start()
    await node.run(2)
    assert not node.kubelet.calls.keys() & {"Get", "List"}


async def test_devices_on_two_nodes_are_named_in_the_flag_or_the_refusal(node):
    await node.start()
    lenient = await with_gpus(node, 0, 1)
    await lenient.run("main")
    decision = await node.reported(lenient)
    assert decision.flags
    [item] = await node.attention()
    assert item.startswith("pod-misaligned: container main")
    assert decision.containers[0].misaligned
    assert any("gpu are on nodes 0-1" in reason for reason in decision.containers[0].reasons)
    strict = {"annotations": {"bayplan.dev/topology-policy": "single-numa-node"}}
    with pytest.raises(RefusedError, match="gpu are on nodes 0-1"):
        await (await with_gpus(node, 0, 1, metadata=strict)).create("main")


async def test_kubelets_checkpoint_stands_in_for_an_init_container_and_for_a_rate_limit(node):
    await node.start()
    pod = await node.add(container("main", 1), init=[container("setup", 1, gpu=1)])
    write_checkpoint(node, pod, "setup")
    assert await home(pod, "setup") == {1}

    node.kubelet.refusals = 1000
    pod = await with_gpus(node, 1)
    write_checkpoint(node, pod, "main")
    assert await home(pod) == {1}
    assert not (await node.reported(pod)).flags


async def test_a_silent_kubelet_is_done_without_and_the_decision_says_so(node):
    await node.start(handler_budget=2)
    node.kubelet.may_reply.clear()
    pod = await with_gpus(node, 1)
    assert (await pod.create("main")).message.linux.resources.cpu.mems == "0"
    assert "without kubelet's list of devices" in (await node.reported(pod)).flags[0]


async def publish(node, **attributes_by_device):
    listed = [{"name": name, "attributes": found} for name, found in attributes_by_device.items()]
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": node.name, "pool": pool, "devices": listed}
    await node.kube.create(SLICES, {"metadata": {"name": node.name}, "spec": spec})


async def with_claim(node, device):
    """Kubelet names the device, as it does from 1.31."""
    pod = await node.add(
        container("main", 1, claims=[{"name": "gpu"}]),
        resourceClaims=[{"name": "gpu", "resourceClaimName": "unread"}],
    )
    held = v1.ClaimResource(driver_name=DRIVER, pool_name=node.name, device_name=device)
    claim = v1.DynamicResource(claim_resources=[held])
    node.kubelet.pods.append(listed_pod(pod.name, dynamic_resources=[claim]))
    return pod


async def test_a_pod_that_started_while_the_orm_was_away_is_placed_beside_its_device(node):
    await publish(node, gpu={"numaNode": {"int": 1}})
    await node.start()
    await node.stop()
    pod = await with_claim(node, "gpu")
    await pod.run("main")
    await node.start()
    assert (pod["main"].mems, node.manager.pods[pod.uid].decision.flags) == ({1}, ())


async def test_a_dra_device_is_found_by_whichever_attribute_its_driver_gives(node):
    for folder in ("sys/bus/pci/devices/0000:97:00.0", "sys/devices/pci0000:96/0000:96:02.0"):
        (node.folder / folder).mkdir(parents=True)
        (node.folder / folder / "numa_node").write_text("1\n")
    on_node_1 = {
        "number": {"dra.net/numaNode": {"int": 1}},
        "text": {"numa": {"string": "1"}},
        "address": {"pciBusID": {"string": "0000:97:00.0"}},
        "root": {"resource.kubernetes.io/pcieRoot": {"string": "pci0000:96"}},
    }
    await publish(node, **on_node_1, nowhere={"numaNode": {"int": -1}}, silent={})
    await node.start()
    for device in ("nowhere", "silent"):
        assert await home(await with_claim(node, device)) == {0}
    unlisted = await with_claim(node, "unlisted")
    await unlisted.run("main")
    assert "no ResourceSlice of this node lists" in (await node.reported(unlisted)).flags[0]
    for device in on_node_1:
        assert await home(await with_claim(node, device)) == {1}, device


@pytest.mark.parametrize("extended", [False, True])
async def test_containers_that_use_different_requests_of_one_claim_each_follow_their_own(
    node, extended
):
    await publish(node, a={"numaNode": {"int": 0}}, b={"numaNode": {"int": 1}})
    await node.start()
    name, chosen = f"claim-{uuid.uuid4().hex[:8]}", {"first": "b", "second": "a"}
    requests = [{"name": each, "exactly": {"deviceClassName": DRIVER}} for each in chosen]
    await node.kube.create(
        CLAIMS,
        {
            "metadata": {"name": name, "namespace": "default"},
            "spec": {"devices": {"requests": requests}},
        },
    )
    results = [
        {"request": request, "driver": DRIVER, "pool": node.name, "device": device}
        for request, device in chosen.items()
    ]
    allocated = {"status": {"allocation": {"devices": {"results": results}}}}
    await node.kube.patch(CLAIMS, name, allocated, namespace="default", subresource="status")
    if extended:
        pod = await node.add(*(container(each, 1, gpu=1) for each in chosen))
        mappings = [{"containerName": c, "resourceName": GPU, "requestName": c} for c in chosen]
        made = {"resourceClaimName": name, "requestMappings": mappings}
        await node.set_status(pod, extendedResourceClaimStatus=made)
        workloads = node.manager._engine.workloads
        await eventually(lambda: (seen := workloads.spec(pod.uid)) and claim_names(seen))
    else:
        pod = await node.add(
            *(container(each, 1, claims=[{"name": "gpus", "request": each}]) for each in chosen),
            resourceClaims=[{"name": "gpus", "resourceClaimName": name}],
        )
    # Kubelet credits each container with all of the claim's devices.
    held = [v1.ClaimResource(driver_name=DRIVER, pool_name=node.name, device_name=d) for d in "ab"]
    both = [v1.DynamicResource(claim_resources=held)]
    containers = [v1.ContainerResources(name=each, dynamic_resources=both) for each in chosen]
    node.kubelet.pods.append(
        v1.PodResources(name=pod.name, namespace="default", containers=containers)
    )
    assert (await home(pod, "first"), await home(pod, "second")) == ({1}, {0})
    assert not (await node.reported(pod)).flags


async def test_advice_names_a_free_device_beside_free_cpus(node):
    node.configure(topologyPolicy="single-numa-node")
    await node.start()
    await node.run(3)
    node.kubelet.totals.devices.extend(devices(GPU, f"gpu{n}", numa=n) for n in (0, 1))
    with pytest.raises(RefusedError, match=r"would fit with .*gpu1"):
        await (await with_gpus(node, 0)).create("main")


async def test_a_container_placed_without_its_devices_moves_to_them_at_its_next_start(node):
    await node.start()
    node.kubelet.refusals = 1000
    pod = await with_gpus(node, 1)
    assert await home(pod) == {0}
    await pod.stop("main")
    assert await home(pod) == {0}

    node.kubelet.refusals = 0
    await node.restart()
    await pod.resize("main", cpu=2, memory="128Mi")
    await node.manager.allocate(pod.spec)
    assert pod["main"].mems == {0}
    assert "far from its devices" in "".join((await node.reported(pod)).flags)
    await pod.stop("main")
    assert await home(pod) == {1}
    assert not (await node.reported(pod)).flags


async def test_a_container_is_not_refused_for_devices_that_were_learnt_after_it_was_placed(node):
    node.configure(topologyPolicy="single-numa-node", topologyScope="pod")
    await node.start()
    pod = await node.add(container("first", 1), container("main", 1, gpu=1))
    node.kubelet.pods.append(listed_pod(pod.name, devices(GPU, "gpu0", numa=1)))
    node.kubelet.refusals = 1000
    assert await home(pod, "first") == {0}
    node.kubelet.refusals = 0
    assert (await home(pod), pod["first"].mems) == ({0}, {0})
    assert "a later change was refused" in "".join((await node.reported(pod)).flags)


async def test_start_up_waits_for_slices_that_come_after_the_pods(node, monkeypatch):
    await publish(node, gpu={"numaNode": {"int": 1}})
    await node.start()
    await node.stop()
    pod = await with_claim(node, "gpu")
    await pod.run("main")
    discover = KubeClient.served_versions

    async def slowly(client, group):
        await asyncio.sleep(1)  # Longer than a look-up may take.
        return await discover(client, group)

    monkeypatch.setattr(KubeClient, "served_versions", slowly)
    monkeypatch.setattr("bayplan.orm.service.LISTING_SECONDS", 30)
    await node.start(handler_budget=1)
    assert pod["main"].mems == {1}
