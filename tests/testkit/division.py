"""Two cards and three NICs on two PCIe switches, to be offered in shares and pairs."""

from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.hardware.sources.paths import Paths
from testkit.dra import API
from testkit.dra_scheduler import ScheduledRig
from testkit.waiting import eventually

GI = 1 << 30
GPU, NIC, PAIR = "example.com/gpu", "example.com/vf", "example.com/pair"
SMALL, LARGE = f"{GPU}-10gi", f"{GPU}-40gi"
CARDS = {"name": GPU, "paths": ["/dev/gpu*"], "env": {"CARD": "{id}"}}
SHARED = CARDS | {"shares": ["10Gi", "40Gi"], "attributes": {"memoryBytes": 81559 << 20}}
NICS = {"name": NIC, "paths": ["/dev/vf*"], "env": {"VF": "{id}"}}
PAIRED = CARDS, NICS, {"name": PAIR, "together": [GPU, NIC]}
SWITCHES = {"gpu0": "a", "gpu1": "b", "vf0": "b", "vf1": "b", "vf2": "a"}


@asynccontextmanager
async def rig_with_switches(server, folder, monkeypatch):
    scan = Paths.scan

    def on_switches(source, host):
        for each in scan(source, host):
            yield replace(each, pcie_path=("root", "port", SWITCHES[each.id], each.id, each.id))

    monkeypatch.setattr(Paths, "scan", on_switches)
    async with KubeClient(load_credentials(server.kubeconfig)) as kube:
        rig = await ScheduledRig(server, kube, folder).set_up(ports=0)
        for name in SWITCHES:
            (rig.dev / name).touch()
        yield rig


async def until_free(rig, **wanted):
    """Until the report has so many free of each name, and pods can ask for them."""
    wanted = {f"example.com/{name.replace('_', '-')}": number for name, number in wanted.items()}

    async def matches():
        report = await rig.report()
        held = {each.device for claim in report.claims for each in claim.devices}
        free = Counter(
            d.resource for d in report.devices if d.healthy and not d.taken and d.id not in held
        )
        assert {name: free[name] for name in wanted} == wanted
        classes = (await rig.kube.list_all(API.classes, Json)).items
        assert wanted.keys() <= {each["spec"].get("extendedResourceName") for each in classes}
        return await rig.published()

    await eventually(matches)


async def until_entry(rig, check):
    async def matches():
        return check(await rig.published())

    await eventually(matches)


async def start(rig, driver, name, count=1):
    """Runs a pod that only has `limits`. Gives its claim, and its container's variables."""
    claim = await rig.bound(await rig.ask(limits=[{name: count}]))
    return claim, rig.container(await driver.prepare(claim))[0]
