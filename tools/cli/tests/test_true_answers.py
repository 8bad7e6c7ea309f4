"""`plan --cluster` and `explain` against what a real scheduler then does, on seeded clusters."""

from collections import Counter

import pytest

from bayplan.cli.cluster.live import read_cluster
from bayplan.cli.explain.gathering import explain_among, look_up
from bayplan.cli.explain.owners import Reference
from bayplan.cli.plan.cluster import on_cluster
from bayplan.cli.plan.view import cluster_data
from bayplan.cli.workloads.manifests import manifests_of
from bayplan.cli.workloads.objects import objects_in
from bayplan.cli.workloads.values import from_json
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit import random_clusters as clusters
from testkit.dra_scheduler import running_scheduler

PODS_EACH = 5


async def planned(kube, cases):
    """One plan for all the pods, made before any of them exists."""
    pods = [pod for case in cases for pod, _ in case.pods]
    claims = [c | {"kind": "ResourceClaim"} for case in cases for _, own in case.pods for c in own]
    objects = objects_in([from_json(each, "test") for each in (*claims, *pods)])
    plan = on_cluster(await read_cluster(kube, []), manifests_of(objects, "test", print))
    return {each["name"]: each for each in cluster_data(list(plan))["pods"]}


async def compare(kube, seeds):
    cases = [clusters.random_case(seed, PODS_EACH) for seed in seeds]
    await clusters.set_up(kube, cases)
    plan, tally = await planned(kube, cases), Counter()
    await clusters.make_claims(kube, [pod for case in cases for pod in case.pods])
    for number in range(PODS_EACH):
        real = await clusters.judged(kube, [case.pods[number] for case in cases])
        for case, pod in list(zip(cases, real, strict=True)):
            name, node = pod["metadata"]["name"], pod["spec"].get("nodeName", "")
            if any(each["fits"] is None for each in plan[name]["nodes"]):
                cases.remove(case)  # What its later pods find is not known either.
                continue
            assert plan[name]["node"] == node, (plan[name], pod["status"])
            facts = await look_up(kube, "cases", Reference.parse(name))
            story = await explain_among(kube, facts, [])
            tally[bool(node)] += 1
            if node:
                assert story.obstacles == [], name
            else:
                assert {each.fits for each in story.nodes} == {False}, (name, story.nodes)
                assert not story.obstacles[0].startswith("the scheduler"), (name, story.obstacles)
        await clusters.remove_unbound(kube, real)
    assert min(tally[True], tally[False]) > len(seeds)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seeds", [range(2000, 2012), pytest.param(range(2012, 2072), marks=pytest.mark.slow)], ids=str
)
async def test_plan_and_explain_agree_with_what_the_scheduler_does(seeds):
    with running_scheduler(NEWEST_KUBERNETES) as server:
        async with KubeClient(load_credentials(server.kubeconfig)) as kube:
            await compare(kube, seeds)
