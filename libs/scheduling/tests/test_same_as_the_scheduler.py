"""Verdicts and devices, against a real kube-scheduler's, on seeded random cases."""

from collections import Counter

import msgspec
import pytest

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import Pod
from bayplan.dra.selection import Taint
from bayplan.dra.slices import amount_of
from bayplan.dra.snapshot import read_snapshot
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from bayplan.scheduling import NewPod, Node, NodeRules, Scheduler, pod_requests
from testkit import random_clusters as clusters
from testkit.dra_scheduler import running_scheduler

PODS_EACH = 5


def node_of(case):
    room = {name: amount_of(each) for name, each in case.node["status"]["allocatable"].items()}
    taints = msgspec.convert(case.node["spec"]["taints"], list[Taint])
    return Node(case.name, case.node["metadata"]["labels"], taints, allocatable=room)


def new_pod(manifest, snapshot):
    pod, claims = msgspec.convert(manifest, Pod), {c.metadata.name: c for c in snapshot.claims}
    used = {each.name: claims[each.resource_claim_name] for each in pod.spec.resource_claims}
    return NewPod(pod, used, msgspec.convert(manifest["spec"], NodeRules))


async def compare(kube, seeds):
    cases = [clusters.random_case(seed, PODS_EACH) for seed in seeds]
    nodes, tally, wrong = [node_of(case) for case in cases], Counter(), []
    await clusters.set_up(kube, cases)
    await clusters.make_claims(kube, [pod for case in cases for pod in case.pods])
    snapshot = await read_snapshot(kube)
    for number in range(PODS_EACH):
        pods, scheduler = [case.pods[number] for case in cases], Scheduler(snapshot)
        news = [new_pod(manifest, snapshot) for manifest, _ in pods]
        verdicts = [scheduler.fit(new, node) for new, node in zip(news, nodes, strict=True)]
        real = await clusters.judged(kube, pods)
        await clusters.remove_unbound(kube, real)
        snapshot = await read_snapshot(kube)
        for new, node, verdict, pod in zip(news, nodes, verdicts, real, strict=True):
            name, bound = pod["metadata"]["name"], bool(pod["spec"].get("nodeName"))
            tally[verdict.lacks[0].kind if verdict.lacks else verdict.fits] += 1
            if bound:
                node.pods.append((name, pod_requests(new.pod)))
            if verdict.fits not in (None, bound):
                said = pod["status"]["conditions"][0].get("message", "it is bound")
                wrong.append(f"{name}: {verdict.reason or 'fits'}, but {said}")
            elif verdict.fits:
                for entry, claim in new_pod(pod, snapshot).claims.items():
                    ours = [(pick.request, pick.device.id) for pick in verdict.allocations[entry]]
                    if ours != (theirs := [(r.request, r.device_id) for r in claim.results]):
                        wrong.append(f"{name}: {ours}, but {theirs}")
    print(tally)
    assert not wrong, "\n".join(wrong)
    assert tally[None] <= tally.total() // 50
    assert min(tally[True], tally["amount"]) > tally.total() // 5
    assert tally["constraint"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seeds",
    [
        range(50),
        *(pytest.param(range(n, n + 200), marks=pytest.mark.slow) for n in range(50, 1050, 200)),
    ],
    ids=str,
)
async def test_every_verdict_and_device_is_the_schedulers(seeds):
    with running_scheduler(NEWEST_KUBERNETES) as server:
        async with KubeClient(load_credentials(server.kubeconfig)) as kube:
            await compare(kube, seeds)
