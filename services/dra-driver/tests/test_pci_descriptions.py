"""What Multus and KubeVirt read about a claimed PCI function."""

import json
from pathlib import Path

import pytest

from bayplan.common.kube.resources import PODS
from bayplan.dra_driver.offer import device_name
from testkit.devices import Sysroot
from testkit.dra import DRIVER, SERIAL, serial
from testkit.waiting import eventually

PF, ADDRESSES = "0000:3b:00.0", ("0000:3b:02.0", "0000:3b:02.1")
VF = {"name": "example.com/vf", "pci": {"physicalFunction": PF}}
FIRST, SECOND = (device_name(VF["name"], address) for address in ADDRESSES)
DEVICE_INFO = "/var/run/k8s.cni.cncf.io/devinfo/dp"
ATTRIBUTES = "/var/run/kubernetes.io/dra-device-attributes"


@pytest.fixture
def machine(rig):
    machine = Sysroot(rig.folder / "host")
    machine.pci(PF, driver="ice", numa=1)
    for address in ADDRESSES:
        machine.pci(address, driver="iavf", physfn=PF, numa=1, **{"class": "0x020000"})
    rig.offer(VF, SERIAL)
    return machine


def mounted(rig, claim):
    """What each device's CDI edits mount: the files' content, by their path in the container."""
    return [
        {
            mount["containerPath"]: json.loads(Path(mount["hostPath"]).read_text())
            for mount in device["containerEdits"]["mounts"]
        }
        for device in json.loads(rig.spec_path(claim).read_text())["devices"]
    ]


async def test_multus_finds_attributes_a_file_and_the_sriov_plugins_variables(rig, machine):
    info = machine.path(f"{DEVICE_INFO}/example.com-vf-{ADDRESSES[0]}-device.json")
    async with rig.driver() as driver:
        await rig.until_published(FIRST, SECOND, serial(0), serial(1))
        published = await rig.published()
        assert [
            [published[name]["attributes"][f"k8s.cni.cncf.io/{key}"]["string"] for key in keys]
            for name in (FIRST, serial(0))
            for keys in [("deviceID", "resourceName")]
        ] == [[ADDRESSES[0], "example.com/vf"], ["ttyS0", "example.com/serial"]]

        claim = await rig.claim(FIRST)
        env, _ = rig.container(await driver.prepare(claim))
        assert env["PCIDEVICE_EXAMPLE_COM_VF"] == ADDRESSES[0]
        assert list(json.loads(env["PCIDEVICE_EXAMPLE_COM_VF_INFO"])) == [ADDRESSES[0]]
        pci = {"pci-address": ADDRESSES[0], "pf-pci-address": PF}
        assert json.loads(info.read_text()) == {"type": "pci", "version": "1.1.0", "pci": pci}
        await driver.unprepare(claim)
        assert not info.exists()


async def test_to_multus_a_share_and_a_pair_have_the_names_that_pods_ask_for(rig, machine):
    gpu = {"name": "example.com/gpu", "paths": ["/dev/ttyS0"], "shares": ["1Gi"], "memory": "1Gi"}
    rig.offer(VF, gpu, {"name": "example.com/pair", "together": [gpu["name"], VF["name"]]})

    async def as_multus_reads_it():
        attributes = [each["attributes"] for each in (await rig.published()).values()]
        assert {
            tuple(each[f"k8s.cni.cncf.io/{key}"]["string"] for key in ("resourceName", "deviceID"))
            for each in attributes
        } >= {("example.com/gpu-1gi", "ttyS0"), ("example.com/pair", ADDRESSES[0])}
        return True

    async with rig.driver():
        await eventually(as_multus_reads_it)


async def test_each_request_has_one_metadata_file_with_all_its_devices(rig, machine):
    claim = await rig.claim(FIRST, {"device": SECOND, "request": "r0"}, name="nics")
    async with rig.driver() as driver:
        for _ in range(2):
            await driver.prepare(claim)
        first, second = mounted(rig, claim)
        assert first == second
        [(path, document)] = first.items()
        assert path == f"{ATTRIBUTES}/resourceclaims/nics/r0/{DRIVER}-metadata.json"
        assert document["apiVersion"] == "metadata.resource.k8s.io/v1alpha1"
        assert "podClaimName" not in document
        [request] = document["requests"]
        assert [
            (each["name"], each["attributes"]["resource.kubernetes.io/pciBusID"])
            for each in request["devices"]
        ] == [(FIRST, {"string": ADDRESSES[0]}), (SECOND, {"string": ADDRESSES[1]})]
        assert request["devices"][0]["attributes"]["resource.kubernetes.io/numaNode"] == {"int": 1}
        await driver.unprepare(claim)
        assert not list(rig.folder.glob(f"run/dra-driver/{DRIVER}/*"))


async def test_a_templates_claim_is_filed_under_the_pods_name_for_it(rig, machine):
    spec = {
        "nodeName": rig.name,
        "resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "any"}],
        "containers": [{"name": "compute", "image": "i"}],
    }
    pod = await rig.kube.create(
        PODS, {"metadata": {"name": "vm", "namespace": rig.name}, "spec": spec}
    )
    pod["status"] = {"resourceClaimStatuses": [{"name": "nic", "resourceClaimName": "vm-nic-x7"}]}
    pod = await rig.kube.replace(PODS, pod, subresource="status")
    claim = await rig.claim({"device": FIRST, "request": "r0/best"}, name="vm-nic-x7", pods=[pod])
    async with rig.driver() as driver:
        await driver.prepare(claim)
        [files] = mounted(rig, claim)
    document = files[f"{ATTRIBUTES}/resourceclaimtemplates/nic/r0/{DRIVER}-metadata.json"]
    assert (document["podClaimName"], document["requests"][0]["name"]) == ("nic", "r0")
