"""The node that faults are thrown at, and the pods that come and go on it."""

import itertools
import os
import stat
from contextlib import contextmanager, suppress

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import SERVICES
from testkit.sandbox import pod, running_sandbox

STATE = "/var/lib/bayplan"
PODS = "/api/v1/namespaces/default/pods"
LOCAL_MAJOR = 240  # Set aside for local use, so no driver is behind these nodes.
PLUGGED = [f"plugged{n}" for n in range(3)]
CLAIMED = [f"claimed{n}" for n in range(3)]
DEVICES = PLUGGED + CLAIMED
INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: all, reservedCpus: "0"}
resources:
  - {name: example.com/plugged, paths: [/dev/chaos/plugged*]}
  - {name: example.com/claimed, paths: [/dev/chaos/claimed*], expose: dra}
"""
TEMPLATE = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: claimed}
spec:
  spec:
    devices:
      requests: [{name: one, exactly: {deviceClassName: claimed.example.com}}]
"""
KINDS = ("shared", "plugged", "claimed", "pinned")
_numbers = itertools.count()


@contextmanager
def staged_node():
    with running_sandbox(inventory=INVENTORY, services=[]) as node:
        # A small file system of its own, which can be filled or made read-only.
        node.run(["sh", "-c", f"mkdir -p {STATE} && mount -t tmpfs -o size=4m tmpfs {STATE}"])
        node.path("/dev/chaos").mkdir()
        for name in DEVICES:
            plug(node, name)
        for service in SERVICES:
            node.start_service(service, wait=False)
        for service in SERVICES:
            node.wait_ready(service)
        node.apply(TEMPLATE)
        yield node


def plug(node, name):
    number = os.makedev(LOCAL_MAJOR, DEVICES.index(name))
    os.mknod(node.path(f"/dev/chaos/{name}"), stat.S_IFCHR | 0o600, number)


def new_pod(kind):
    """Its name starts with its kind, which is how the checker knows what it should have."""
    limits = {"plugged": {"example.com/plugged": 1}, "pinned": {"cpu": 1, "memory": "32Mi"}}
    manifest = pod(f"{kind}-{next(_numbers)}", limits=limits.get(kind))
    if kind == "claimed":
        manifest["spec"]["resourceClaims"] = [{"name": "c", "resourceClaimTemplateName": "claimed"}]
        manifest["spec"]["containers"][0]["resources"]["claims"] = [{"name": "c"}]
    return manifest


def churn(node, random, *, population=9):
    """One step: delete a pod or make one. More are wanted than fit, so holders change hands."""
    with suppress(SandboxError):  # The API server may be down.
        listed = (node.cluster.read(PODS) or {}).get("items", [])
        alive = [p["metadata"]["name"] for p in listed if "deletionTimestamp" not in p["metadata"]]
        if len(alive) >= population:
            node.cluster.call("DELETE", f"{PODS}/{random.choice(alive)}")
        else:
            node.cluster.call("POST", PODS, new_pod(random.choice(KINDS)))
