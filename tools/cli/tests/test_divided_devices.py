"""What the commands say of shares and pairs, with the real driver and scheduler."""

import json
import re
from dataclasses import replace

import pytest

from bayplan.cli.cluster.facts import read_facts
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.nodes.direct import cluster_objects
from bayplan.cli.nodes.figures import physical_devices
from bayplan.common.kube.resources import NODES
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.division import (
    CARDS,
    GPU,
    LARGE,
    NIC,
    NICS,
    PAIR,
    PAIRED,
    SHARED,
    SMALL,
    rig_with_switches,
    start,
    until_entry,
    until_free,
)
from testkit.dra_scheduler import running_scheduler
from testkit.holdings import node_reports, run_bayplan
from testkit.waiting import eventually


@pytest.fixture(scope="module")
def server():
    with running_scheduler(NEWEST_KUBERNETES) as running:
        yield running


@pytest.fixture
async def rig(server, short_tmp, monkeypatch):
    async with rig_with_switches(server, short_tmp, monkeypatch) as rig:
        yield rig


async def test_status_counts_what_still_fits_and_names_the_holders_of_shares_and_pairs(rig):
    async def status(*arguments):
        done = await run_bayplan("status", *arguments, home=rig.folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    rig.offer(SHARED, NICS, PAIRED[2])
    async with rig.driver() as driver:
        await until_free(rig, pair=2, gpu_10gi=14)
        await start(rig, driver, SMALL, 4)
        await start(rig, driver, PAIR)
        await until_free(rig, pair=0, gpu_10gi=3)
        [node] = json.loads(await status("-o", "json"))["nodes"]
        shown = re.sub(" +", " ", await status(rig.name) + await status())
    assert {r["name"]: (r["total"], r["held"], r["free"]) for r in node["resources"]} == {
        GPU: (2, 0, 0),
        SMALL: (14, 4, 3),
        LARGE: (2, 0, 0),
        NIC: (3, 0, 2),
        PAIR: (2, 1, 0),
    }
    assert [each["enforced_by"] for each in node["memory_limits"]] == ["counted"] * 2
    for words in (
        f"{SMALL}: gpu0 x4",
        f"{PAIR}: gpu1+vf0",
        "gpu0: shares are only counted",
        f"{GPU} 0/2 held (0 free)",
        "gpu1(0/7 held)(no room)",
    ):
        assert words in shown


async def test_explain_names_the_holder_of_a_size_that_an_edit_has_dropped(rig):
    card = SHARED | {"paths": ["/dev/gpu0"]}
    rig.offer(card)
    async with rig.driver() as driver:
        await until_free(rig, gpu_40gi=1)
        large, _ = await start(rig, driver, LARGE)
        rig.offer(card | {"shares": ["50Gi"]})
        await rig.store_inventory()
        await until_free(rig, gpu_50gi=0)
        await until_entry(rig, lambda entries: any("-50g" in name for name in entries))
        name = await rig.ask(limits=[{f"{GPU}-50gi": 1}])
        cluster = {"KUBECONFIG": str(rig.api_server.kubeconfig)}
        done = await run_bayplan("explain", name, "-n", rig.name, home=rig.folder, **cluster)
    assert f"held by {rig.name}/{large['status']['reservedFor'][0]['name']}" in done.stdout


@pytest.mark.parametrize("asked", [SMALL, PAIR])
async def test_a_holder_is_still_named_after_an_edit_has_dropped_what_it_asked_for(rig, asked):
    card, nic = {"paths": ["/dev/gpu0"]}, NICS | {"paths": ["/dev/vf2"]}
    rig.offer(SHARED | card, nic, PAIRED[2])
    async with rig.driver() as driver:
        await until_free(rig, pair=1, gpu_10gi=7)
        claim, _ = await start(rig, driver, asked)
    rig.offer(CARDS | card, nic)
    async with rig.driver():
        await until_free(rig, gpu=0, vf=int(asked == SMALL))
        await until_entry(rig, lambda entries: not any(name.endswith("40g0") for name in entries))
        waiting = await rig.ask(limits=[{GPU: 1}])

        async def judged():
            return (await rig.read_pod(waiting))["status"].get("conditions")

        await eventually(judged)
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        await rig.kube.patch(NODES, rig.name, ready, subresource="status")
        objects = await cluster_objects(rig.kube, rig.name)
        reports = objects.describe(node_reports(rig.name, claims=await rig.report()))
        facts = await read_facts(rig.kube)
    holder = claim["status"]["reservedFor"][0]["name"]
    held = {d.resource: [pod.name for pod in d.holders] for d in physical_devices(reports)}
    assert held == {asked: [holder], GPU: [holder], NIC: [holder] * (asked == PAIR)}
    overview = Overview([reports], rig.name, replace(facts, time=facts.time + 60))
    assert overview.attention == []
    assert overview.queues == {(GPU,): [f"{rig.name}/{waiting}"]}
