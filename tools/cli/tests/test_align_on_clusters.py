"""`bayplan align` on a cluster, held to what the real scheduler then does."""

import json
import random
from collections import Counter

import pytest
import yaml

from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.dra_scheduler import running_scheduler
from testkit.gpu_nodes import DRA, GPU, NIC, device_classes, gpu_node
from testkit.waiting import wait_for
from testkit.workloads import invoke, pod, replicated


@pytest.fixture(scope="module")
def cluster():
    with running_scheduler(NEWEST_KUBERNETES) as server:
        create(server, device_classes())
        yield server


def create(cluster, objects):
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin=listed)


def align(cluster, *objects):
    done = invoke("align", "-f", "-", "--kubeconfig", cluster.kubeconfig, stdin=json.dumps(objects))
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout), done.stderr


def job(node, cpu, gpus, **spec):
    return pod(node, cpu, {GPU: gpus}, nodeSelector={"node": node}, **spec)


def until_seen(cluster, node):
    """Until the scheduler binds a pod to one of the node's GPUs."""
    probe = job(node, 1, 1)
    probe["spec"]["containers"][0]["image"] = "i"
    create(cluster, [probe])
    wait_for(lambda: cluster.kubectl("get", "pod", node, "-o=jsonpath={.spec.nodeName}"), within=60)


def bound(cluster, objects):
    """Makes the pods, with claims as the controller would. Gives those that get a node."""
    templates = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] != "Pod"}
    pods, claims = [json.loads(json.dumps(o)) for o in objects if o["kind"] == "Pod"], []
    for each in pods:
        for container in each["spec"]["containers"] + each["spec"].get("initContainers", []):
            container["image"] = "i"
        for entry in each["spec"].get("resourceClaims", ()):
            entry["resourceClaimName"] = name = f"{each['metadata']['name']}-{entry['name']}"
            made = templates[entry.pop("resourceClaimTemplateName")]
            claims.append(DRA | made | {"kind": "ResourceClaim", "metadata": {"name": name}})
    create(cluster, claims + pods)
    names = {each["metadata"]["name"] for each in pods}

    def judged():
        listed = json.loads(cluster.kubectl("get", "pods", "-o", "json"))["items"]
        own = [each for each in listed if each["metadata"]["name"] in names]
        for each in (each for each in own if "nodeName" not in each["spec"]):
            [condition] = each["status"].get("conditions") or [{"message": "could not find"}]
            assert "could not find" not in condition["message"], each
        return [{each["metadata"]["name"] for each in own if "nodeName" in each["spec"]}]

    return wait_for(judged, within=120)[0]


def test_eight_gpus_are_spread_evenly_with_cpus_beside_each_part(cluster):
    create(cluster, gpu_node("eight", (24, 24), [0] * 4 + [1] * 4))
    objects, said = align(cluster, job("eight", 32, 8))
    devices = objects[0]["spec"]["spec"]["devices"]
    requests = {each["name"]: each["exactly"] for each in devices["requests"]}
    half = {"cpu": "16", "memory": "512Mi"}
    assert [requests[f"cpus-{n}"]["capacity"]["requests"] for n in (1, 2)] == [half, half]
    assert [requests[f"gpu-{n}"]["count"] for n in (1, 2)] == [4, 4]
    parts = [each["requests"] for each in devices["constraints"]]
    assert parts == [["cpus-1", "gpu-1"], ["cpus-2", "gpu-2"]]
    assert "spread over up to 2 NUMA nodes" in said
    assert bound(cluster, objects) == {"eight"}


def test_a_gpu_on_no_numa_node_is_claimed_without_the_constraint():
    with running_scheduler(NEWEST_KUBERNETES) as own:
        create(own, device_classes() + gpu_node("cloud", (16,), [None]))
        objects, said = align(own, job("cloud", 4, 1))
        assert "constraints" not in objects[0]["spec"]["spec"]["devices"]
        assert "not known to be on a NUMA node" in said
        assert bound(own, objects) == {"cloud"}


def test_the_pod_still_reaches_a_node_that_is_tainted_with_its_resource(cluster):
    create(cluster, gpu_node("managed", taints=[{"key": GPU, "effect": "NoSchedule"}]))
    objects, _ = align(cluster, job("managed", 4, 1))
    assert len(objects) == 2
    assert bound(cluster, objects) == {"managed"}


def test_a_resource_that_is_back_at_the_device_plugin_is_not_claimed(cluster):
    """While its class is left over, the scheduler fails on such a pod that has any claim."""
    create(cluster, gpu_node("moved", gpus=(), room={NIC: "2"}))
    original = pod("moved", 4, {NIC: 1}, nodeSelector={"node": "moved"})
    objects, said = align(cluster, original)
    assert NIC in objects[-1]["spec"]["containers"][0]["resources"]["limits"]
    assert "Pod moved" in said
    assert bound(cluster, objects) == {"moved"}


def test_no_replica_loses_its_place(cluster):
    create(cluster, gpu_node("packed", (15, 15), labels={"pool": "packed"}))
    one = pod("packed", 10, nodeSelector={"pool": "packed"})
    for replicas, parts in ((2, 1), (3, 2)):
        deployment = replicated(replicas, one)
        deployment["spec"]["strategy"] = {"type": "Recreate"}
        [template, _], _ = align(cluster, deployment)
        assert len(template["spec"]["spec"]["devices"]["requests"]) == parts

    create(cluster, gpu_node("plain", (15, 15), labels={"pool": "packed"}, claims=False))
    daemon = replicated(1, one) | {"kind": "DaemonSet"}
    assert align(cluster, replicated(6, one), daemon)[0] == [replicated(6, one), daemon]
    said = align(cluster, replicated(6, one), daemon, replicated(1, one))[1]
    assert "there is room for 6 pods of it, but only 2 once aligned" in said
    assert "DaemonSet packed is left alone: aligned, it would not fit on plain" in said
    assert "it no longer fits on plain" in said


def random_case(seed):
    """A machine as `gpu_node` takes it, and the spec of a pod."""
    rng = random.Random(seed)
    numa = range(rng.choice([1, 2, 2, 2, 4]))
    cpus = [rng.choice([4, 8, 15])] * len(numa)
    cpus[0] -= rng.choice([0, 1, 2])
    even = [node for node in numa for _ in range(rng.choice([1, 2, 4]) if seed % 3 else 2)]
    gpus = rng.choice([even, even, even, [rng.choice(numa) for _ in even]])
    machine = {"cpus": cpus, "gpus": gpus, "nics": [rng.choice(numa)] * 2, "gib": 16}
    machine |= {"step": rng.choice([1, 1, 2]), "claims": rng.random() < 0.95}

    def container(name, share, **more):
        limits = {"cpu": max(int(sum(cpus) * share), 1), "memory": f"{rng.choice([1, 4, 20])}Gi"}
        limits |= {GPU: max(int(len(gpus) * share), 1)} if rng.random() < 0.7 else {}
        limits |= {NIC: 1} if rng.random() < 0.3 else {}
        if rng.random() < 0.15:
            return {"name": name, "resources": {"limits": limits, "requests": {"cpu": 1}}} | more
        return {"name": name, "resources": {"limits": limits}} | more

    shares = rng.choice([[0.2], [0.5], [0.7], [0.9], [1], [0.2, 0.2], [0.5, 0.3]])
    kinds = rng.choice([[], [], [], [{}], [{"restartPolicy": "Always"}]])
    return machine, {
        "containers": [container(f"c{n}", share) for n, share in enumerate(shares)],
        "initContainers": [container("init", rng.choice([0.1, 0.6]), **kind) for kind in kinds],
    }


@pytest.mark.parametrize(
    "seeds",
    [
        range(50),
        *(pytest.param(range(n, n + 100), marks=pytest.mark.slow) for n in range(50, 550, 100)),
    ],
    ids=lambda seeds: f"from-{seeds[0]}",
)
@pytest.mark.timeout(600)
def test_no_pod_that_runs_on_an_empty_machine_stays_pending_once_aligned(seeds):
    cases = {f"case-{seed}": random_case(seed) for seed in seeds}

    def pods(side):
        return [
            pod(f"{name}-{side}", nodeSelector={"node": f"{name}-{side}"}, **spec)
            for name, (_, spec) in cases.items()
        ]

    with running_scheduler(NEWEST_KUBERNETES) as cluster:
        twins = [(f"{name}-{side}", case[0]) for name, case in cases.items() for side in "ab"]
        nodes = [each for name, machine in twins for each in gpu_node(name, **machine)]
        create(cluster, device_classes() + nodes + gpu_node("last"))
        objects, said = align(cluster, *pods("b"))
        # Watches deliver in order, so this proves that the scheduler has seen every slice.
        until_seen(cluster, "last")
        ran, runs = ({name[:-2] for name in bound(cluster, each)} for each in (pods("a"), objects))
    assert not (broken := ran - runs), yaml.safe_dump({name: cases[name] for name in broken})
    changed = {o["metadata"]["name"][:-2] for o in objects if "resourceClaims" in o["spec"]}
    assert {name for name in cases.keys() - changed if f"Pod {name}-b is left" not in said} == set()
    tally = Counter(ran=len(ran), aligned=len(ran & changed), spread=said.count("is spread over"))
    print(tally)
    assert tally["aligned"] > len(ran) / 2 > len(cases) / 4
    assert tally["spread"] > len(cases) / 10
