"""Seeded random slices, claims and pods, each case on a node of its own, and what becomes of them
under a real scheduler."""

import asyncio
import random
from dataclasses import dataclass, field

from bayplan.common.kube.client import ApiError, Json
from bayplan.common.kube.resources import NODES, PODS, Resource
from bayplan.dra.api import ResourceApi
from testkit.waiting import eventually

API = ResourceApi("v1")
RULES = Resource("resource.k8s.io", "v1", "devicetaintrules")
NAMESPACES = Resource("", "v1", "namespaces")
DRIVERS = {"gpu": "gpu.test", "nic": "nic.test"}
NUMA = "resource.kubernetes.io/numaNode"
SELECTORS = [
    '$.model == "big"',
    '$.model != "big"',
    '$.model in ["big", "small"]',
    "has($.rare) && $.rare",
    "$.rare",
    '$.firmware.isGreaterThan(semver("1.2.0"))',
    'device.attributes["resource.kubernetes.io"].numaNode == 0',
    '"x.io" in device.attributes && device.attributes["x.io"].a == 1',
    '!has(device.attributes["x.io"].a)',
    'has(%.memory) && %.memory.compareTo(quantity("4Gi")) >= 0',
    "device.allowMultipleAllocations",
    '["big"].exists(each, each == $.model)',
]
POLICIES = [
    {},
    {"requestPolicy": {"default": "1Gi", "validRange": {"min": "1Gi", "step": "1Gi"}}},
    {"requestPolicy": {"default": "2Gi", "validRange": {"min": "1Gi", "max": "3Gi"}}},
    {"requestPolicy": {"default": "1Gi", "validValues": ["1Gi", "4Gi"]}},
]


@dataclass
class Case:
    """Its pods are made one after another, so that the earlier ones hold devices."""

    name: str
    objects: list = field(default_factory=list)
    node: dict = field(default_factory=dict)
    pods: list = field(default_factory=list)
    """Each pod, with the claims that are made along with it."""


def random_case(seed, pods):
    rng, case = random.Random(seed), Case(f"case-{seed}")
    room = {"pods": "110", "cpu": rng.choice(["2", "8", "8"]), "memory": "8Gi"}
    room |= rng.choice([{}, {}, {}, {"test.io/nic": "0"}, {"test.io/nic": "3"}])
    ready = [{"type": "Ready", "status": "True"}]
    case.node = {
        "metadata": {"name": case.name, "labels": {"case": case.name}},
        "spec": {"taints": [{"key": "busy", "effect": "NoSchedule"}] * (rng.random() < 0.03)},
        "status": {"capacity": room, "allocatable": room, "conditions": ready},
    }
    for driver in DRIVERS.values():
        case.objects += _pool(rng, case.name, driver)
    if rng.random() < 0.15:
        selector = {"pool": case.name} | rng.choice([{"device": "d0"}, {"driver": "nic.test"}])
        taint = {"key": "repair", "effect": rng.choice(["NoSchedule", "NoSchedule", "None"])}
        spec = {"deviceSelector": selector, "taint": taint}
        case.objects.append((RULES, {"metadata": {"name": case.name}, "spec": spec}))
    for number in range(pods):
        case.pods.append(_pod(rng, case, f"{case.name}-{number}"))
    return case


def _pool(rng, node, driver):
    counted, sharing = rng.random() < 0.35, rng.choice([0, 0, 0.4, 1])
    devices = []
    for number in range(rng.choice([0, 2, 3, 4, 4, 6, 8, 8, 12, 36])):
        attributes = {
            "model": {"string": rng.choice(["big", "small"])},
            "firmware": {"version": rng.choice(["1.2.0", "1.10.0"])},
            "slot": rng.choice([{"int": 1}, {"int": 2}, {"int": 3}, {"bool": True}]),
        }
        attributes |= {NUMA: {"int": rng.randrange(3)}} if rng.random() < 0.95 else {}
        attributes |= {"rare": {"bool": True}} if rng.random() < 0.6 else {}
        device = {"name": f"d{number}", "attributes": attributes}
        size = {"value": rng.choice(["4Gi", "8Gi"])}
        if rng.random() < sharing:
            device["allowMultipleAllocations"] = True
            size |= rng.choice(POLICIES)
        if rng.random() < 0.9:
            device["capacity"] = {"memory": size}
        if rng.random() < 0.1:
            effect = rng.choice(["NoSchedule", "NoExecute", "None"])
            device["taints"] = [{"key": "repair", "value": "soon", "effect": effect}]
        if counted and rng.random() < 0.8:
            device["consumesCounters"] = [
                {"counterSet": name, "counters": {"units": {"value": str(rng.randint(1, 3))}}}
                for name in rng.sample(["a", "b", "c"], rng.choice([1, 1, 2]))
            ]
        devices.append(device)
    sets = [{"name": n, "counters": {"units": {"value": str(rng.randint(2, 6))}}} for n in "abc"]
    cut = rng.randint(0, len(devices))
    parts = [{"devices": devices[:cut]}, {"devices": devices[cut:]}]
    parts += [{"sharedCounters": sets}] * counted
    pool = {"name": node, "generation": 2, "resourceSliceCount": len(parts)}
    pool["resourceSliceCount"] += rng.random() < 0.03
    specs = [part | {"pool": pool} for part in parts]
    if rng.random() < 0.1:
        old = pool | {"generation": 1, "resourceSliceCount": 1}
        specs.append({"devices": [{"name": "old"}], "pool": old})
    where = {"driver": driver, "nodeName": node}
    return [
        (API.slices, {"metadata": {"name": f"{node}-{driver}-{9 - n}"}, "spec": spec | where})
        for n, spec in enumerate(specs)
    ]


def _choice(rng):
    kind = rng.choice(list(DRIVERS))
    choice = {"deviceClassName": kind if rng.random() < 0.99 else "absent"}
    if rng.random() < 0.05:
        choice["allocationMode"] = "All"
    else:
        choice["count"] = rng.choice([1] * 12 + [2] * 5 + [3, 3, 4] + [33] * (rng.random() < 0.3))
    if rng.random() < 0.25:
        text = rng.choice(SELECTORS).replace("$", f'device.attributes["{DRIVERS[kind]}"]')
        text = text.replace("%", f'device.capacity["{DRIVERS[kind]}"]')
        choice["selectors"] = [{"cel": {"expression": text}}]
    if rng.random() < 0.25:
        choice["capacity"] = {"requests": {"memory": rng.choice(["512Mi", "1536Mi", "3Gi", "5Gi"])}}
    if rng.random() < 0.15:
        how = rng.choice([{"operator": "Exists"}, {"value": "soon"}, {"effect": "NoExecute"}])
        choice["tolerations"] = [{"key": "repair"} | how]
    return choice


def _claim(rng, name):
    requests, names = [], []
    for number in range(rng.choice([1, 1, 1, 2, 2, 3])):
        names.append(request := f"r{number}")
        if rng.random() < 0.2:
            choices = [_choice(rng) | {"name": each} for each in ("a", "b")]
            requests.append({"name": request, "firstAvailable": choices})
            names.append(f"{request}/a")
        else:
            admin = {"adminAccess": True} if rng.random() < 0.04 else {}
            requests.append({"name": request, "exactly": _choice(rng) | admin})
    constraints = [
        {
            rng.choice(["matchAttribute", "matchAttribute", "distinctAttribute"]): rng.choice(
                [NUMA] * 5 + ["gpu.test/slot", "gpu.test/model"]
            ),
            "requests": rng.choice([[], rng.sample(names, rng.randint(1, len(names)))]),
        }
        for _ in range(rng.choice([0, 0, 0, 1, 1, 1, 2]))
    ]
    spec = {"devices": {"requests": requests, "constraints": constraints}}
    return {"metadata": {"name": name, "namespace": "cases"}, "spec": spec}


def _pod(rng, case, name):
    def container(name, **more):
        limits = {"cpu": rng.choice(["100m", "100m", "1"])}
        for each in ("test.io/gpu", "test.io/nic", "deviceclass.resource.kubernetes.io/gpu"):
            limits |= {each: str(rng.randint(1, 2))} if rng.random() < by_limits else {}
        return {"name": name, "image": "i", "resources": {"limits": limits}} | more

    claims = [_claim(rng, f"{name}-{n}") for n in range(rng.choice([0, 1, 1, 1, 1, 2]))]
    by_limits = 0.03 if claims else 0.3
    used = [each["metadata"]["name"] for each in claims]
    earlier = [each["metadata"]["name"] for _, made in case.pods for each in made]
    used += [rng.choice(earlier)] if earlier and rng.random() < 0.15 else []
    kinds = [rng.choice([{}, {"restartPolicy": "Always"}]) for _ in range(rng.choice([0, 0, 1, 2]))]
    spec = {
        "nodeSelector": {"case": case.name},
        "terminationGracePeriodSeconds": 0,
        "initContainers": [container(f"i{n}", **kind) for n, kind in enumerate(kinds)],
        "containers": [container(f"c{n}") for n in range(rng.choice([1, 1, 2]))],
        "resourceClaims": [{"name": f"e{n}", "resourceClaimName": c} for n, c in enumerate(used)],
    }
    metadata = {"name": name, "namespace": "cases"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, claims


async def each_of(work):
    turns = asyncio.Semaphore(16)

    async def one(call):
        async with turns:
            return await call

    return await asyncio.gather(*map(one, work))


async def set_up(kube, cases):
    """Returns once the scheduler has seen every node, slice and rule."""
    admin = {"resource.kubernetes.io/admin-access": "true"}
    try:
        await kube.create(NAMESPACES, {"metadata": {"name": "cases", "labels": admin}})
        for name, driver in (DRIVERS | {"last": "last.test"}).items():
            spec = {"selectors": [{"cel": {"expression": f'device.driver == "{driver}"'}}]}
            spec["extendedResourceName"] = f"test.io/{name}"
            await kube.create(API.classes, {"metadata": {"name": name}, "spec": spec})
    except ApiError as error:
        if error.status != 409:
            raise
    await each_of(kube.create(NODES, case.node) for case in cases)
    await each_of(kube.create(*each) for case in cases for each in case.objects)
    # Watches deliver in order, so a pod that gets the last slice's device proves the rest seen.
    name = f"after-{cases[0].name}"
    await kube.create(NODES, cases[0].node | {"metadata": {"name": name}, "spec": {}})
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "last.test", "nodeName": name, "pool": pool, "devices": [{"name": "d"}]}
    await kube.create(API.slices, {"metadata": {"name": name}, "spec": spec})
    containers = [{"name": "c", "image": "i", "resources": {"limits": {"test.io/last": "1"}}}]
    metadata = {"name": name, "namespace": "cases"}
    await kube.create(PODS, {"metadata": metadata, "spec": {"containers": containers}})

    async def bound():
        return (await kube.get(PODS, name, Json, namespace="cases"))["spec"].get("nodeName")

    await eventually(bound, within=120)


async def make_claims(kube, pods):
    await each_of(kube.create(API.claims, claim) for _, claims in pods for claim in claims)


async def judged(kube, pods):
    """Makes the pods, and gives each as it is once the scheduler has bound or refused it."""
    await each_of(kube.create(PODS, pod) for pod, _ in pods)

    def is_judged(pod):
        # Its cache may be behind for a claim, and then it tries again.
        said = [each.get("message", "") for each in pod["status"].get("conditions", ())]
        return pod["spec"].get("nodeName") or (
            said and "could not find ResourceClaim" not in said[0]
        )

    async def all_judged():
        listed = (await kube.list_all(PODS, Json, namespace="cases")).items
        by_name = {pod["metadata"]["name"]: pod for pod in listed}
        found = [by_name[pod["metadata"]["name"]] for pod, _ in pods]
        assert not (waiting := [pod for pod in found if not is_judged(pod)]), waiting[0]
        return found

    return await eventually(all_judged, within=150)


async def remove_unbound(kube, pods):
    """So that they cannot take, at a later try, what the next pod of their case is to get."""
    names = [pod["metadata"]["name"] for pod in pods if not pod["spec"].get("nodeName")]
    await each_of(kube.delete(PODS, name, namespace="cases") for name in names)
