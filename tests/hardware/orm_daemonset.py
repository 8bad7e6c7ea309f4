"""The ORM's shipped DaemonSet, with this checkout mounted in place of its image.

An image would take many minutes to unpack under emulation. The pod's security context, mounts,
rights and update strategy are the shipped ones.
"""

import yaml

from bayplan.sandbox.options import NAMESPACE
from testkit.checkout import ROOT, run_from_checkout
from testkit.waiting import wait_for

PATH = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/bayplan-orm"


class OrmDaemonSet:
    def __init__(self, node, inventory):
        self._node = node
        self._objects = list(
            yaml.safe_load_all(node.kubectl("kustomize", ROOT / "deploy/services/orm"))
        )
        self._named("ConfigMap")["data"]["inventory.yaml"] = inventory
        self._template = self._named("DaemonSet")["spec"]["template"]
        [self._container] = self._template["spec"]["containers"]
        run_from_checkout(self._template["spec"], "orm")
        # Emulation is slow, and a look-up that runs out of time would leave the device out.
        self._container["args"] += ["--handler-budget=15", "--reconcile-period=10"]
        self._container["startupProbe"]["periodSeconds"] = 10
        del self._container["livenessProbe"], self._container["readinessProbe"]

    def _named(self, kind):
        return next(each for each in self._objects if each["kind"] == kind)

    def install(self):
        self._node.apply(self._objects)
        return wait_for(self._only_ready_pod, within=900)

    def upgrade(self, inventory=None):
        """A surge update. Gives the new pod, once the old one has gone."""
        if inventory:
            self._named("ConfigMap")["data"]["inventory.yaml"] = inventory
        annotations = self._template["metadata"]["annotations"]
        annotations["revision"] = str(int(annotations.get("revision", 0)) + 1)
        return self.install()

    def stop(self):
        self._node.cluster.call("DELETE", PATH)
        self._node.delete_pods(*(p["metadata"]["name"] for p in self._pods()), namespace=NAMESPACE)

    def clean_up(self):
        """Run `--cleanup` in a pod like the service's. Gives its phase and its log."""
        container = self._container | {"args": [*self._container["args"], "--cleanup"]}
        del container["startupProbe"]
        spec = self._template["spec"] | {"containers": [container], "restartPolicy": "Never"}
        self._node.create_pod({"metadata": {"name": "clean", "namespace": NAMESPACE}, "spec": spec})

        def ended():
            phase = self._node.read_pod("clean", NAMESPACE)["status"]["phase"]
            return phase in ("Succeeded", "Failed") and phase

        return wait_for(ended, within=600), self.log("clean")

    def log(self, name):
        return self._node.cluster.read(f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/log")

    def _pods(self):
        listed = self._node.cluster.read(f"/api/v1/namespaces/{NAMESPACE}/pods")
        assert listed, "the API server does not answer"
        return listed["items"]

    def _only_ready_pod(self):
        pods = self._pods()
        assert len(pods) == 1, [pod["metadata"]["name"] for pod in pods]
        [pod] = pods
        wanted = self._template["metadata"]["annotations"].get("revision")
        assert pod["metadata"]["annotations"].get("revision") == wanted
        statuses = pod["status"].get("containerStatuses") or [{}]
        if statuses[0].get("restartCount"):
            raise RuntimeError(f"the ORM crashed: {self.log(pod['metadata']['name'])}")
        assert statuses[0].get("ready"), pod["status"]
        return pod
