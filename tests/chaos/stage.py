"""The cluster that faults are thrown at, and the pods that come and go on it."""

import itertools
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import SERVICES
from bayplan.sandbox.services import start_guard
from chaos import cards, links
from chaos.sticks import SYSFS, Sticks
from testkit import aligned
from testkit.sandbox import pod, running_sandbox

STATE = "/var/lib/bayplan"
PODS = "/api/v1/namespaces/default/pods"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
NODE_SERVICES = [service for service in SERVICES if service != "informer"]
PINNING_NODE, CLAIMS_NODE = "sandbox", "sandbox-2"
EVICT_AFTER = 2
INVENTORY = f"""
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: all
  reservedCpus: "0"
  onRefusal: {{action: evict, after: {EVICT_AFTER}s}}
  overrides:
    - nodeSelector: {{kubernetes.io/hostname: {CLAIMS_NODE}}}
      mode: claims
resources:
  - name: example.com/plugged
    paths: [{{path: /dev/chaos/by-id/plugged*, containerPath: /dev/stick, fileMode: "0666"}}]
    onLoss: {{action: evict, after: {EVICT_AFTER}s}}
  - name: example.com/claimed
    expose: dra
    paths: [{{path: /dev/chaos/by-id/claimed*, containerPath: /dev/stick, fileMode: "0666"}}]
    onLoss: {{action: evict, after: {EVICT_AFTER}s}}
{links.RESOURCE}{cards.RESOURCE}"""
RIVALS = """\
  - name: example.com/plugged-too
    paths: [{path: /dev/chaos/by-id/plugged*, containerPath: /dev/stick}]
  - name: example.com/claimed-too
    expose: dra
    paths: [{path: /dev/chaos/by-id/claimed*, containerPath: /dev/stick}]
"""
"""More resources for the same sticks."""
HOOK_SECONDS = 6
TEMPLATE = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: claimed}
spec:
  spec:
    devices:
      requests: [{name: one, exactly: {deviceClassName: claimed.example.com}}]
"""
KINDS = ("shared", "plugged", "claimed", "named", "pinned", "aligned", "wired", *cards.GIB_OF)
"""A named pod asks for a DRA device as an extended resource, and a wired one for an interface.
An aligned one claims a CPU. The last ones ask for a card, or a share of one."""
RESOURCE_OF = {"plugged": "plugged", "claimed": "claimed", "named": "claimed"}
CPU_KINDS = ("pinned", "aligned")
DEPLOYED_KINDS = ("plugged", "named", "pinned")
"""Each also has a Deployment, because only a pod with a controller is ever evicted."""
_numbers = itertools.count()


class Stage:
    def __init__(self, cluster):
        self.cluster = cluster
        self.nodes = cluster.nodes
        self.logs = cluster.home / "logs"
        self.sticks = {n.name: Sticks(n, at, self.note) for at, n in enumerate(self.nodes, 1)}
        self.deployments = set()
        self.links = {}
        """By node: its interfaces as they were made."""

    def note(self, text):
        """Into chaos.log, which is kept beside the services' logs and has their clock."""
        with (self.logs / "chaos.log").open("a") as log:
            log.write(f"{datetime.now(UTC).isoformat(timespec='milliseconds')} {text}\n")

    def pods(self):
        """None while the API server is away."""
        return (self.cluster.cluster.read(PODS) or {}).get("items")

    def deploy(self, kinds):
        """A new Deployment of each kind, in place of those before."""
        manifests = [deployment(kind) for kind in kinds]
        before, self.deployments = self.deployments, {m["metadata"]["name"] for m in manifests}
        for name in before:
            self.cluster.cluster.call("DELETE", f"{DEPLOYMENTS}/{name}").raise_for_status()
        for manifest in manifests:
            self.cluster.cluster.call("POST", DEPLOYMENTS, manifest).raise_for_status()


@contextmanager
def staged_cluster():
    # Kubelet would otherwise wait for minutes before it restarted a container once more.
    prompt = {"crashLoopBackOff": {"maxContainerRestartPeriod": "2s"}}
    prompt |= {"nodeStatusUpdateFrequency": "2s"}
    options = {"nodes": 2, "cgroup_driver": "systemd", "kubelet_config": prompt}
    with running_sandbox(inventory=INVENTORY, services=[], logs="chaos", **options) as cluster:
        stage = Stage(cluster)
        instances = [(cluster, "informer"), *itertools.product(stage.nodes, NODE_SERVICES)]
        cluster.cluster.grant_rights([*SERVICES, "network"])
        for manifests in (TEMPLATE, aligned.template("cpu", cpus=1, vf=False)):
            cluster.apply(manifests)
        for node in stage.nodes:
            mount_folders(node)
            cards.make(node)
            links.make(node)
            start_guard(node)
            stage.links[node.name] = links.states(node)
        for node, service in instances:
            node.start_service(service, wait=False)
        for node, service in instances:
            node.wait_ready(service)
        yield stage


def mount_folders(node):
    """The sticks' sysfs, and a small file system for the state, which can be filled or locked."""
    for folder, mount_point in SYSFS.items():
        node.run(["mount", "--bind", folder, mount_point])
    node.run(["sh", "-c", f"mkdir -p {STATE} && mount -t tmpfs -o size=4m tmpfs {STATE}"])


def new_pod(kind, node=""):
    """Its name starts with its kind, which is how the checker knows what it should have."""
    name = f"{kind}-{next(_numbers)}"
    node = PINNING_NODE if kind == "pinned" else node
    where = {"nodeSelector": {"kubernetes.io/hostname": node}} if node else {}
    if kind == "aligned":
        return aligned.claiming(name, "cpu", 1, **where)
    limits = {
        "plugged": {"example.com/plugged": 1},
        "named": {"example.com/claimed": 1},
        "wired": {"example.com/wired": 1},
        **{kind: {resource: 1} for kind, resource in cards.NAME_OF.items()},
        "pinned": {"cpu": 1, "memory": "32Mi"},
    }
    manifest = pod(name, limits=limits.get(kind), **where)
    if kind == "claimed":
        manifest["spec"]["resourceClaims"] = [{"name": "c", "resourceClaimTemplateName": "claimed"}]
        manifest["spec"]["containers"][0]["resources"]["claims"] = [{"name": "c"}]
    return manifest


def deployment(kind):
    name = f"{kind}-deployed-{next(_numbers)}"
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": new_pod(kind)["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def is_deployed(found_pod):
    return "ownerReferences" in found_pod["metadata"]


def churn(stage, random, *, population=18):
    """One step: delete a pod or make one. More are wanted than fit, so holders change hands.

    It leaves pods with labels alone: those are the Deployments' and the probes.
    """
    alive = [
        each["metadata"]["name"]
        for each in stage.pods() or ()
        if "labels" not in each["metadata"] and "deletionTimestamp" not in each["metadata"]
    ]
    with suppress(SandboxError):  # The API server may be down.
        if len(alive) >= population:
            stage.cluster.cluster.call("DELETE", f"{PODS}/{random.choice(alive)}")
        else:
            [kind] = random.choices(KINDS, [1 if each in cards.GIB_OF else 2 for each in KINDS])
            manifest = new_pod(kind)
            if kind in RESOURCE_OF and random.random() < 0.4:
                # Until it ends, at each start, the pod's status does not show the container.
                hook = {"exec": {"command": ["sleep", str(HOOK_SECONDS)]}}
                manifest["spec"]["containers"][0]["lifecycle"] = {"postStart": hook}
            stage.cluster.cluster.call("POST", PODS, manifest)
