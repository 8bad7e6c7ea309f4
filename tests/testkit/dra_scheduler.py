"""A real scheduler beside a real API server, so that a rig's slices are judged by their reader."""

import secrets
from contextlib import contextmanager

from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import NODES, PODS
from bayplan.sandbox import control_plane, toolchain
from bayplan.sandbox.options import Options
from testkit.api_server import running_api_server
from testkit.dra import API, Rig
from testkit.processes import running
from testkit.waiting import eventually


@contextmanager
def running_scheduler(kubernetes, *flags, **gates):
    """Gives its API server."""
    options = Options(kubernetes=kubernetes, feature_gates=gates)
    program = toolchain.program("kube-scheduler", kubernetes=kubernetes)
    with running_api_server(kubernetes=kubernetes, feature_gates=gates) as server:
        arguments = control_plane.scheduler_arguments(options, server.kubeconfig)
        with running([program, *arguments, *flags], log=server.pki / "scheduler.log"):
            yield server


class ScheduledRig(Rig):
    """The scheduler allocates. The test still plays kubelet, and the controller manager."""

    async def set_up(self, ports=2):
        await super().set_up(ports)
        room = {"pods": "110", "cpu": "1", "memory": "1Gi"}
        status = {"status": {"capacity": room, "allocatable": room}}
        await self.kube.patch(NODES, self.name, status, subresource="status")
        await self.kube.patch(NODES, self.name, {"metadata": {"labels": {"rig": self.name}}})
        return self

    async def ask(self, *, limits=(), replicas=0, **request):
        """Makes a pod and gives its name. It has a claim, or a container for each of `limits`."""
        name = f"p-{secrets.token_hex(4)}"
        metadata = {"name": name, "namespace": self.name}
        spec = {"nodeSelector": {"rig": self.name}, "terminationGracePeriodSeconds": 0}
        if not limits:
            if replicas:
                request["capacity"] = {"requests": {"replicas": str(replicas)}}
            wanted = {"name": "r", "exactly": {"deviceClassName": "serial.example.com", **request}}
            claim = {"metadata": metadata, "spec": {"devices": {"requests": [wanted]}}}
            await self.kube.create(API.claims, claim)
            spec["resourceClaims"] = [{"name": "c", "resourceClaimName": name}]
        spec["containers"] = [
            {"name": f"c{n}", "image": "i", "resources": resources}
            for n, resources in enumerate([{"limits": each} for each in limits] or [{}])
        ]
        await self.kube.create(PODS, {"metadata": metadata, "spec": spec})
        return name

    async def read_pod(self, name):
        return await self.kube.get(PODS, name, Json, namespace=self.name)

    async def bound(self, name):
        """The pod's claim, once the pod has its node."""

        async def has_node():
            pod = await self.read_pod(name)
            assert pod["spec"].get("nodeName"), pod["status"]
            return pod

        status = (await eventually(has_node, within=30))["status"]
        claim = status.get("extendedResourceClaimStatus", {}).get("resourceClaimName", name)
        return await self.kube.get(API.claims, claim, Json, namespace=self.name)

    async def run(self, driver, **request):
        claim = await self.bound(await self.ask(**request))
        await driver.prepare(claim)
        return claim

    async def waits(self, *, because="cannot allocate all claims", **request):
        """Fails if the scheduler finds room for such a pod."""
        name = await self.ask(**request)

        async def verdict():
            return (await self.read_pod(name))["status"].get("conditions")

        [scheduled] = await eventually(verdict)
        assert scheduled.get("reason") == "Unschedulable", scheduled
        assert because in scheduled["message"]
        await self.kube.delete(PODS, name, namespace=self.name)

    async def end(self, driver, claim):
        await driver.unprepare(claim)
        name = claim["metadata"]["name"]
        await self.deallocate(await self.kube.get(API.claims, name, Json, namespace=self.name))
