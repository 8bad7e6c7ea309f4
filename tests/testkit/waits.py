"""Situations in which kubelet, left alone, makes a user wait a minute. Each gives the seconds."""

import json
import os
import stat
import time
from contextlib import contextmanager
from datetime import datetime

from bayplan.common.cpulist import format_cpulist
from bayplan.sandbox.options import API_PORT, INVENTORY_CONFIG_MAP, NAMESPACE, NODE_ADDRESS
from bayplan.sandbox.pki import write_kubeconfig
from testkit import aligned
from testkit.dra import DRIVER
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

DOORS = {"dra": "example.com/claimed", "device-plugin": "example.com/plugged"}
TEMPLATES = {"dra-driver": "device", "orm": "cpu"}
# It ignores SIGTERM, so it outlives its pod object. It prints for as long as it runs.
STUBBORN = "while :; do echo running; sleep 0.1; done"
LONGEST = 150


def inventory(**more):
    """One device at each door and one CPU to claim. `more` are further DRA resources' counts."""
    reserved = sorted(os.sched_getaffinity(0))[:-1]
    resources = [{"name": name, "expose": k, "paths": [f"/dev/{k}"]} for k, name in DOORS.items()]
    resources += [
        {"name": f"example.com/{k}", "expose": "dra", "count": n} for k, n in more.items()
    ]
    placement = {"mode": "claims", "reservedCpus": format_cpulist(reserved)}
    head = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory"}
    return json.dumps(head | {"placement": placement, "resources": resources})


@contextmanager
def sandbox(**options):
    services = ["device-plugin", "dra-driver", "orm"]
    with running_sandbox(inventory=inventory(), services=services, logs="waits", **options) as node:
        for minor, door in enumerate(DOORS):
            os.mknod(node.path(f"/dev/{door}"), stat.S_IFCHR, os.makedev(240, minor))
        node.apply(aligned.template(TEMPLATES["orm"], cpus=1, vf=False))
        device = json.loads(aligned.template(TEMPLATES["dra-driver"]))
        request = {"name": "r", "exactly": {"deviceClassName": "claimed.example.com"}}
        device["spec"]["spec"]["devices"] = {"requests": [request]}
        node.apply(json.dumps(device))
        yield node


def replacement_after_forced_deletion(node, door):
    """From the deletion to the replacement's first line. Fails if the two ran at one time."""
    old, new = f"{door}-old", f"{door}-new"

    def create(name):
        if door == "dra":
            return node.create_pod(_claiming(name, "dra-driver", STUBBORN))
        return node.create_pod(pod(name, limits={DOORS[door]: "1"}, command=STUBBORN))

    with _log_of(node, create(old)).open() as old_log:
        node.wait_running(old)
        began = time.time()
        node.cluster.call("DELETE", f"/api/v1/namespaces/default/pods/{old}?gracePeriodSeconds=0")
        started = _time_of(_log_of(node, create(new)).read_text())
        assert _time_of(old_log.readlines()[-1]) < started, "two containers had the device"
    node.delete_pods(new)
    return started - began


def start_after_return(node, service):
    """From the start of the service's process to the first line of a pod bound in its absence."""
    name, driver = f"for-{service}", aligned.CPUS if service == "orm" else DRIVER
    wait_for(lambda: aligned.offered(node, driver))
    node.stop(service)
    created = node.create_pod(_claiming(name, service, STUBBORN))
    fields = f"reason%3DFailedPrepareDynamicResources,involvedObject.uid%3D{_uid(created)}"
    wait_for(lambda: node.cluster.read(f"/api/v1/events?fieldSelector={fields}")["items"])
    began = time.time()
    node.start(service)
    started = _time_of(_log_of(node, created).read_text())
    node.delete_pods(name)
    return started - began


def mount_inventory(node):
    """Gives the DRA driver what its DaemonSet would: a pod, that pod's volume and its token."""
    name, account = "driver", "bayplan-dra-driver"
    volume = {"name": "inventory", "configMap": {"name": INVENTORY_CONFIG_MAP}}
    manifest = pod(name, volumes=[volume], serviceAccountName=account)
    manifest["metadata"]["namespace"] = NAMESPACE
    manifest["spec"]["containers"][0]["volumeMounts"] = [
        {"name": "inventory", "mountPath": "/etc/b"}
    ]
    uid = _uid(node.run_pod(manifest))
    kubeconfig = write_kubeconfig(
        node.pki / "pod.kubeconfig",
        server=f"https://{NODE_ADDRESS}:{API_PORT}",
        pki=node.pki,
        user={"token": node.cluster.token("dra-driver", pod=name)},
    )
    folder = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~configmap/inventory"
    flags = [f"--config={folder}/inventory.yaml", f"--kubeconfig={kubeconfig}"]
    node.start_service("dra-driver", *flags, f"--own-pod={NAMESPACE}/{name}")


def offer_after_edit(node, count):
    """From an edit of the ConfigMap to `count` more devices in the slices. Mount it first."""
    edit = {"data": {"inventory.yaml": inventory(added=count)}}
    metadata = {"name": INVENTORY_CONFIG_MAP, "namespace": NAMESPACE}
    path = f"/api/v1/namespaces/{NAMESPACE}/configmaps/{INVENTORY_CONFIG_MAP}"
    began = time.time()
    assert node.cluster.call("PUT", path, {"metadata": metadata, **edit}).is_success
    wait_for(
        lambda: aligned.offered(node, DRIVER) == {node.name: [1] * (1 + count)}, within=LONGEST
    )
    return time.time() - began


def _claiming(name, service, command):
    cpus = 1 if service == "orm" else "100m"
    return aligned.claiming(name, TEMPLATES[service], cpus, command=command)


def _uid(created):
    return created["metadata"]["uid"]


def _log_of(node, created):
    """The container's log, once it has a line."""
    name = created["metadata"]["name"]
    log = node.path(f"/var/log/pods/default_{name}_{_uid(created)}/main/0.log")
    wait_for(lambda: log.exists() and log.read_text(), within=LONGEST)
    return log


def _time_of(line):
    """By the runtime's stamp. A pod's status is refreshed only once a second."""
    return datetime.fromisoformat(line.split()[0]).timestamp()
