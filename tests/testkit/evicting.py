"""One node's pods on a real API server, with a service's own account and the right to evict."""

import uuid
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.events import EventRecorder
from bayplan.common.reports.writer import Reporter
from bayplan.node.eviction.evictor import Evictor
from bayplan.node.pods import NodePods
from bayplan.sandbox.cluster import manifests_dir

SERVICE = "device-plugin"


def eviction_rights():
    return (Path(manifests_dir()) / "before-1.36/rbac.yaml").read_text()


class PretendNode:
    """A Node and a namespace of one name. No kubelet runs, so tests write the pods' status."""

    def __init__(self, api_server, state_dir, *, as_node=False):
        self.api, self.state_dir = api_server, state_dir
        self.name = f"node-{uuid.uuid4().hex[:12]}"
        self.as_node = self.name if as_node else ""
        self.pods_path = f"/api/v1/namespaces/{self.name}/pods"
        for kind in ("nodes", "namespaces"):
            self.call("POST", f"/api/v1/{kind}", {"metadata": {"name": self.name}})
        self.kubeconfig = api_server.kubeconfig_for(SERVICE, node=self.name)

    def call(self, method, path, body=None):
        reply = self.api.call(method, path, body)
        assert reply.is_success, reply.text
        return reply.json()

    def add_pod(self, name, *, controller="owner", bound=True, started=0.0, **metadata):
        """Gives its UID. It is Pending if `started` is None."""
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": controller}
        owners = [owner | {"uid": f"{self.name}-{controller}", "controller": True}]
        body = {
            "metadata": {"name": name, "ownerReferences": owners if controller else [], **metadata},
            "spec": {
                "nodeName": self.name if bound else "",
                "containers": [{"name": "main", "image": "none"}],
            },
        }
        uid = self.call("POST", self.pods_path, body)["metadata"]["uid"]
        if started is not None:
            self.start_container(name, started)
        return uid

    def start_container(self, name, at):
        started = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        container = {"name": "main", "image": "none", "imageID": "", "ready": True}
        status = {
            "phase": "Running",
            "startTime": started,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [container | {"state": {"running": {"startedAt": started}}}],
        }
        pod = self.call("GET", f"{self.pods_path}/{name}")
        self.call("PUT", f"{self.pods_path}/{name}/status", pod | {"status": status})

    def remove_pod(self, name):
        self.call("DELETE", f"{self.pods_path}/{name}?gracePeriodSeconds=0")

    def is_evicted(self, name):
        return "deletionTimestamp" in self.call("GET", f"{self.pods_path}/{name}")["metadata"]

    def events(self, name):
        """The reason and message of each, oldest first."""
        found = self.call("GET", f"/api/v1/namespaces/{self.name}/events")["items"]
        return [(e["reason"], e["message"]) for e in found if e["involvedObject"]["name"] == name]

    def reasons(self, name):
        return [reason for reason, _ in self.events(name)]

    def client(self):
        return KubeClient(load_credentials(self.kubeconfig, as_node=self.as_node))

    @asynccontextmanager
    async def evictor(self):
        """Gives the evictor, and a function that gives what needs attention, by pod."""
        reporter = Reporter(SERVICE, self.name)
        reporter.publish(DevicesReport())
        reporter.lead(1)
        async with self.client() as client, Supervisor() as tasks:
            pods = NodePods(client, self.name)
            events = EventRecorder(client, component="test", node_name=self.name)
            evictor = Evictor(pods, events, reporter, self.state_dir)
            for work in (pods.run, events.run, evictor.run):
                tasks.start("test", work)
            yield evictor, lambda: {a.pod.name: a.message for a in reporter.report.value.attention}
