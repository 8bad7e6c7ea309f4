"""A claim that was made for a pod is read when the pod is bound, and any other when prepared."""

import pytest

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.resources import PODS
from testkit.dra import API, serial, uid_of
from testkit.waiting import eventually


@pytest.fixture
def reads(monkeypatch):
    """The names of the claims that have been read from the API server."""
    names, find = [], KubeClient.find

    async def noting(self, resource, name, *arguments, **options):
        found = await find(self, resource, name, *arguments, **options)
        names.extend([name] * (resource == API.claims))
        return found

    monkeypatch.setattr(KubeClient, "find", noting)
    return names


async def bound_pod(rig, *, owner=True):
    """With a claim on the first port, which its status names as a template's would be."""
    spec = {
        "nodeName": rig.name,
        "terminationGracePeriodSeconds": 0,
        "resourceClaims": [{"name": "port", "resourceClaimTemplateName": "port"}],
        "containers": [{"name": "main", "image": "i"}],
    }
    metadata = {"name": "user", "namespace": rig.name}
    pod = await rig.kube.create(PODS, {"metadata": metadata, "spec": spec})
    claim = await rig.claim(serial(0), name="made", pods=[pod])
    if owner:
        own = {"apiVersion": "v1", "kind": "Pod", "name": "user", "uid": uid_of(pod)}
        claim["metadata"]["ownerReferences"] = [own | {"controller": True}]
        claim = await rig.kube.replace(API.claims, claim)
    pod["status"]["resourceClaimStatuses"] = [{"name": "port", "resourceClaimName": "made"}]
    await rig.kube.replace(PODS, pod, subresource="status")
    return claim


async def test_the_first_prepare_of_a_pods_own_claim_asks_no_server(rig, driver, reads):
    claim = await bound_pod(rig)
    await eventually(lambda: reads == ["made"])

    [device] = (await driver.prepare(claim)).devices
    assert (device.device_name, reads) == (serial(0), ["made"])

    await driver.prepare(claim)
    assert reads == ["made", "made"]


async def test_a_claim_that_the_pod_does_not_own_gets_its_newest_allocation(rig, driver, reads):
    claim = await bound_pod(rig, owner=False)
    await eventually(lambda: reads == ["made"])

    claim = await rig.allocate(await rig.deallocate(claim), [{"device": serial(1)}])
    [device] = (await driver.prepare(claim)).devices
    assert device.device_name == serial(1)


async def test_a_claim_that_was_made_anew_is_not_taken_for_the_one_read(rig, driver, reads):
    old = await bound_pod(rig)
    await eventually(lambda: reads == ["made"])

    await rig.delete(old)
    [device] = (await driver.prepare(await rig.claim(serial(1), name="made"))).devices
    assert device.device_name == serial(1)
