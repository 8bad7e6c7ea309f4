"""`bayplan explain KIND/NAME`, on a real API server. The test stands in for the controllers."""

import uuid

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PodPlacement
from bayplan.cli.explain.gathering import explain_among, look_up
from bayplan.cli.explain.owners import Reference
from bayplan.common.errors import CommandError
from bayplan.common.kube.resources import EVENTS, NODES, PODS, Resource
from testkit.holdings import node_reports, placement, placements
from testkit.live_clusters import node_state
from testkit.sandbox import pod

STICK = "example.com/stick"
REVISION = "deployment.kubernetes.io/revision"


class Namespace:
    def __init__(self, kube):
        self.kube = kube
        self.name = f"owners-{uuid.uuid4().hex[:8]}"

    async def workload(self, kind, name, owner=None, *, revision="", status=None, **spec):
        template = {"metadata": {"labels": {"app": "a"}}, "spec": pod("a")["spec"]}
        spec |= {"selector": {"matchLabels": {"app": "a"}}, "template": template}
        manifest = {"apiVersion": "apps/v1", "kind": kind, "spec": spec}
        manifest["metadata"] = self._metadata(name, owner) | {"annotations": {REVISION: revision}}
        return await self._create(Resource("apps", "v1", f"{kind.lower()}s"), manifest, status)

    async def pod(self, name, owner, *, running, labels=None):
        manifest = pod(name, limits={STICK: 1}, **({"nodeName": "n1"} if running else {}))
        manifest["metadata"] = self._metadata(name, owner) | {"labels": labels or {}}
        await self._create(PODS, manifest, running and {"phase": "Running"})

    async def explain(self, target):
        """The pod "old" holds the one stick."""
        stick = {"resource": STICK, "id": "stick"}
        old = {"pod": {"namespace": self.name, "name": "old"}, "containers": [{"devices": [stick]}]}
        asking = old["pod"] | {"containers": [{"requests": {STICK: "1"}}]}
        node = node_reports(
            holdings=HoldingsReport(devices=[stick | {"healthy": True}], pods=[old]),
            state=node_state(allocatable={STICK: "1"}, pods=[asking]),
        )
        facts = await look_up(self.kube, self.name, Reference.parse(target))
        return await explain_among(self.kube, facts, [node])

    def _metadata(self, name, owner):
        metadata = {"name": name, "namespace": self.name}
        if owner:
            reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
            reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
            metadata["ownerReferences"] = [reference]
        return metadata

    async def _create(self, resource, manifest, status):
        made = await self.kube.create(resource, manifest)
        if status:
            where = {"namespace": self.name, "subresource": "status"}
            await self.kube.patch(resource, made["metadata"]["name"], {"status": status}, **where)
        return made


@pytest.fixture
async def namespace(kube):
    made = Namespace(kube)
    await kube.create(Resource("", "v1", "namespaces"), {"metadata": {"name": made.name}})
    return made


@pytest.mark.parametrize(
    ("rolling", "deadlocked"), [({}, True), ({"maxUnavailable": 1, "maxSurge": 1}, False)]
)
async def test_a_rollout_that_waits_for_its_own_old_pod(namespace, rolling, deadlocked):
    counts = {"replicas": 2, "readyReplicas": 1, "availableReplicas": 1}
    strategy = {"rollingUpdate": rolling}
    web = await namespace.workload(
        "Deployment", "web", revision="2", status=counts, strategy=strategy
    )
    for revision, name in enumerate(["old", "new"], start=1):
        replicas = await namespace.workload(
            "ReplicaSet", f"web-{name}", web, revision=str(revision)
        )
        await namespace.pod(name, replicas, running=name == "old")
    for target in ("deploy/web", "deployments.apps/web", "rs/web-new", "pod/new", "new"):
        story = await namespace.explain(target)
        assert story.name == "new"
        assert ("rollout of Deployment web is deadlocked" in story.obstacles[0]) == deadlocked
        assert ("Recreate" in story.would_fit[0]) == deadlocked
    story = await namespace.explain("Deployment/web")
    assert story.owner == "Deployment/web"
    assert [(each.name, each.state) for each in story.siblings] == [("old", "Running")]


async def test_a_daemon_set_that_surges_deadlocks_too(namespace):
    surging = {"rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 0}}
    agent = await namespace.workload("DaemonSet", "agent", updateStrategy=surging)
    for name in ("old", "new"):
        labels = {"controller-revision-hash": name}
        await namespace.pod(name, agent, running=name == "old", labels=labels)
    assert "maxSurge: 0" in (await namespace.explain("ds/agent")).would_fit[0]


async def test_an_owner_of_any_kind_leads_to_its_pods(namespace):
    metadata = {"name": "train", "uid": str(uuid.uuid4())}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata}
    await namespace.pod("worker", job, running=False)
    assert (await namespace.explain("pytorchjob/train")).name == "worker"


async def test_an_owner_with_no_pod_says_why(namespace):
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    await namespace.workload("Deployment", "empty", status={"conditions": [failure]})
    for target, message in {
        "deploy/empty": "empty has no pod: exceeded quota",
        "deploy/absent": "there is no Deployment absent in namespace",
        "ml/trainer": "for a pod in namespace ml, write trainer -n ml",
    }.items():
        with pytest.raises(CommandError, match=message):
            await namespace.explain(target)


def cpu_node(name, *pods):
    """The ORM has CPUs 2-7 to give out."""
    allocatable = {"cpu": "8", "memory": "16Gi", "pods": "110"}
    state = NodeState(name=name, ready=True, has_synced=True, allocatable=allocatable)
    return node_reports(name, placements=placements(*pods), holdings=HoldingsReport(), state=state)


async def waiting_pod(namespace, **spec):
    manifest = pod("new", limits={"cpu": 4, "memory": "1Gi"}, **spec)
    manifest["metadata"]["namespace"] = namespace.name
    await namespace.kube.create(PODS, manifest)
    return await look_up(namespace.kube, namespace.name, Reference.parse("new"))


async def test_a_refused_pod_is_told_the_nodes_that_have_room(namespace):
    facts = await waiting_pod(namespace, nodeName="n1")
    for name in ("n1", "n2", "n3"):
        await namespace.kube.create(NODES, {"metadata": {"name": name}})
    refusal = PodPlacement(pod={"namespace": namespace.name, "name": "new"}, reason="no room")
    hog = placement("hog", [4, 5, 6, 7], node=1)
    nodes = [cpu_node("n1", hog, refusal), cpu_node("n2"), cpu_node("n3", hog)]
    story = await explain_among(namespace.kube, facts, nodes)
    assert [each.fits for each in story.nodes] == [False, True, False]
    assert "needs 4 CPUs" in story.nodes[2].lacking
    assert story.would_fit[0].startswith("a new pod, on n2: delete it and create it again")


async def test_an_unscheduled_pod_is_told_what_each_node_lacks(namespace):
    facts = await waiting_pod(namespace, nodeSelector={"pool": "fast"})
    story = await explain_among(namespace.kube, facts, [cpu_node("n1"), cpu_node("n2")])
    assert {each.lacking for each in story.nodes} == {"it lacks the label pool=fast"}
    assert story.obstacles == [
        "there is room on n1, but it lacks the label pool=fast; the same goes for n2"
    ]


@pytest.mark.parametrize(
    ("reason", "at", "told"),
    [("Error", "12:00:05", True), ("Error", "11:00:00", False), ("OOMKilled", "12:00:05", False)],
)
async def test_a_container_that_overran_its_share_is_told_so(namespace, kube, reason, at, told):
    manifest = pod("p", nodeName="n1") | {"metadata": {"name": "p", "namespace": namespace.name}}
    made = await kube.create(PODS, manifest)
    name, day = made["spec"]["containers"][0]["name"], "2027-01-01T"
    ended = {
        "exitCode": 137,
        "reason": reason,
        "startedAt": f"{day}12:00:00Z",
        "message": "epoch 3",
    }
    status = {"name": name, "image": "i", "imageID": "i", "state": {"terminated": ended}}
    made["status"] = {"phase": "Failed", "containerStatuses": [status]}
    await kube.replace(PODS, made, subresource="status")
    for container, used in ((name, "12000Mi"), ("other", "1Ti")):
        event = {"type": "Warning", "reason": "GPUMemoryExceeded", "lastTimestamp": f"{day}{at}Z"}
        event["message"] = f"container {container} was ended: it used {used} of the memory of GPU-1"
        event["metadata"] = {"name": container, "namespace": namespace.name}
        event["involvedObject"] = {k: made["metadata"][k] for k in ("namespace", "name", "uid")}
        await kube.create(EVENTS, event)
    story = await namespace.explain("p")
    assert ("it used 12000Mi of the memory" in story.obstacles[0]) == told
    assert any("a larger share" in each for each in story.would_fit) == told
