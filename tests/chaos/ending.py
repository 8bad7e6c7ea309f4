"""With the faults over, nothing may be evicted, and nothing may be left or lost."""

import os

from bayplan.sandbox.options import PATIENCE
from chaos import cards, links
from chaos.containers import running_containers
from chaos.stage import CPU_KINDS, DEPLOYED_KINDS, EVICT_AFTER, PODS, is_deployed, new_pod
from chaos.sticks import EACH
from testkit.waiting import stays, wait_for


def needless_evictions(stage):
    """The Deployments get new pods, on hardware that is free and works. Those must stay."""

    def running():
        pods = [each for each in stage.pods() if is_deployed(each)]
        assert [each["status"]["phase"] for each in pods] == ["Running"] * len(DEPLOYED_KINDS), [
            (each["metadata"]["name"], each["status"]) for each in pods
        ]
        return {p["metadata"]["uid"] for p in pods if "deletionTimestamp" not in p["metadata"]}

    stage.deploy([])
    stage.cluster.cluster.call("DELETE", PODS)
    try:
        wait_for(lambda: not stage.pods(), within=150 * PATIENCE)
    except AssertionError:
        return [f"deleted pods do not end: {[each['metadata']['name'] for each in stage.pods()]}"]
    stage.deploy(DEPLOYED_KINDS)
    try:
        settled = wait_for(running, within=120 * PATIENCE)
    except AssertionError as error:
        return [f"with no fault left, a Deployment does not run: {error}"]
    try:
        stays(lambda: running() == settled, during=2.5 * EVICT_AFTER)
    except AssertionError:
        return ["with no fault left, a Deployment's pod is evicted"]
    return []


def leaks(stage):
    """With every pod gone, nothing may be left, and new pods must be able to have it all."""
    stage.deploy([])
    try:
        wait_for(lambda: not stage.pods(), within=90 * PATIENCE)
        wait_for(lambda: not _claim_specs(stage), within=75)
    except AssertionError:
        return [f"pods, or CDI specs of ended claims, are left: {_claim_specs(stage)}"]
    try:
        wait_for(lambda: _links(stage) == stage.links, within=75)
    except AssertionError:
        return [f"interfaces were lost or changed: {stage.links} became {_links(stage)}"]
    kinds = ["plugged"] * EACH + ["claimed"] * EACH + ["shared"]
    kinds += ["wired"] * len(links.NUMBERS) + ["whole"] * len(cards.MINORS)
    try:
        _run(stage, [new_pod(kind, node.name) for node in stage.nodes for kind in kinds])
        if any(each.cpus != os.sched_getaffinity(0) for each in running_containers(*stage.nodes)):
            return ["a CPU that no pod holds is missing from the shared pool"]
        _run(stage, [new_pod(kind) for kind in CPU_KINDS])
    except AssertionError as error:
        return [f"a new pod cannot have what no pod holds: {error}"]
    pinned = {each.kind for each in running_containers(*stage.nodes) if each.exclusive}
    return [f"a new {kind} pod got no exclusive CPU" for kind in CPU_KINDS if kind not in pinned]


def _run(stage, manifests):
    for name in [stage.cluster.create_pod(each)["metadata"]["name"] for each in manifests]:
        stage.cluster.wait_running(name, within=120)


def _links(stage):
    return {node.name: links.states(node) for node in stage.nodes}


def _claim_specs(stage):
    with_a_uid = "*-????-????-????-*.json"
    return [path.name for node in stage.nodes for path in node.path("/run/cdi").glob(with_a_uid)]
