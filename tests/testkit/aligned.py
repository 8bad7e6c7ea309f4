"""Pods that want CPUs beside a VF, on a captured machine with four VFs on each of two sockets."""

import asyncio
import json
import tarfile

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.reports.reader import read_report
from testkit.sandbox import pod
from testkit.waiting import wait_for

CPUS, VF = "cpus.bayplan.dev", "example.com/vf"
GPUS = {"0000:41:00.0": 0, "0000:c1:00.0": 1}


def unpack_machine(shared_data, into):
    """The capture, with 1 GiB of huge pages and a GPU added to each NUMA node."""
    with tarfile.open(shared_data / "machines/intel-2s-sriov-vfs.tar.gz") as archive:
        archive.extractall(into, filter="data")
    pages = "hugepages/hugepages-2048kB/nr_hugepages"
    files = {f"kernel/mm/{pages}": 1024}
    for address, node in GPUS.items():
        folder = f"devices/pci{address[:7]}/{address}"
        ids = {"vendor": "0x1002", "device": "0x740f", "class": "0x038000", "numa_node": node}
        files |= {f"{folder}/{name}": value for name, value in ids.items()}
        files[f"{folder}/drm/renderD{128 + node}/dev"] = f"226:{128 + node}"
        files[f"devices/system/node/node{node}/{pages}"] = 512
        (into / "sys/bus/pci/devices" / address).symlink_to(f"../../../{folder}")
    for name, content in files.items():
        (into / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (into / "sys" / name).write_text(f"{content}\n")
    return into


def inventory(placement, *, expose="dra"):
    vf = {"name": VF, "expose": expose, "pci": {"vendor": "8086", "device": "1520"}}
    head = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory"}
    return json.dumps(head | {"placement": placement, "resources": [vf]})


def template(name, *, cpus=0, vf=True):
    """A ResourceClaimTemplate whose requests share a NUMA node."""
    amounts = {"deviceClassName": CPUS, "capacity": {"requests": {"cpu": str(cpus)}}}
    requests = [{"name": "cpus", "exactly": amounts}] * bool(cpus)
    requests += [{"name": "vf", "exactly": {"deviceClassName": "vf.example.com"}}] * vf
    constraints = [{"matchAttribute": "resource.kubernetes.io/numaNode"}]
    return json.dumps(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": name},
            "spec": {"spec": {"devices": {"requests": requests, "constraints": constraints}}},
        }
    )


def claiming(name, template_name, cpus, **fields):
    manifest = pod(name, limits={"cpu": str(cpus), "memory": "64Mi"}, **fields)
    manifest["spec"]["resourceClaims"] = [
        {"name": "own", "resourceClaimTemplateName": template_name}
    ]
    manifest["spec"]["containers"][0]["resources"]["claims"] = [{"name": "own"}]
    return manifest


def orm_report(node):
    view = asyncio.run(read_report(node.path("/run/bayplan"), "orm"))
    assert view.report
    return view.report


def offered(cluster, driver):
    """By node: the CPUs of each NUMA node, or for another driver a 1 for each device."""
    found = {}
    slices = cluster.cluster.read("/apis/resource.k8s.io/v1/resourceslices")["items"]
    for spec in (each["spec"] for each in slices if each["spec"]["driver"] == driver):
        for device in spec.get("devices") or ():
            size = device.get("capacity", {}).get("cpu", {"value": 1})["value"]
            found.setdefault(spec["nodeName"], []).append(int(size))
    return found


def until_offered(cluster, cpus, devices):
    """`cpus` is what `offered` should give; each of those nodes also has so many devices."""
    wanted = cpus, {name: [1] * devices for name in cpus}

    def check():
        assert (offered(cluster, CPUS), offered(cluster, "devices.bayplan.dev")) == wanted
        return True

    wait_for(check, within=90)


def given_cpuset(node, found_pod, container="main"):
    """The CPUs and memory nodes with which the runtime created it; None for the shared pool."""
    [status] = (s for s in found_pod["status"]["containerStatuses"] if s["name"] == container)
    id_ = status["containerID"].rpartition("/")[2]
    cpu = node.oci_spec(id_)["linux"]["resources"]["cpu"]
    return (parse_cpulist(cpu["cpus"]), parse_cpulist(cpu["mems"])) if cpu.get("mems") else None


def numa_nodes_of(node, addresses):
    folder = node.path("/sys/bus/pci/devices")
    return {int((folder / address / "numa_node").read_text()) for address in addresses.split(",")}
