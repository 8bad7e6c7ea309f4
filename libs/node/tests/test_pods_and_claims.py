"""The one reading of a node's pods and their claims."""

import msgspec
import pytest

from bayplan.common.kube.objects import MIRROR_ANNOTATION, Key, Pod
from bayplan.node.claims import claim_names, includes, requests_used
from bayplan.node.pods import PodIndex, Presence


def pod(name, *, mirrors="", deleted=False, spec=None, **status):
    metadata = {"name": name, "namespace": "default", "uid": f"{name}-uid"}
    if mirrors:
        metadata["annotations"] = {MIRROR_ANNOTATION: mirrors}
    if deleted:
        metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return msgspec.convert({"metadata": metadata, "spec": spec or {}, "status": status}, Pod)


@pytest.mark.parametrize("forged_first", [False, True])
def test_a_forged_mirror_neither_replaces_nor_ends_a_pod(forged_first):
    real, forged = pod("real"), pod("forged", mirrors="real-uid", phase="Failed")
    index = PodIndex([forged, real] if forged_first else [real, forged])
    assert list(index) == [real]
    assert index.presence("real-uid", current=True) is Presence.PRESENT
    index.update(forged, None)
    assert index.get("real-uid") is real


def test_a_static_pods_own_mirror_is_told_from_a_forged_one():
    forged, mirror = pod("forged", mirrors="hash", phase="Failed"), pod("etcd", mirrors="hash")
    index = PodIndex([forged, mirror])
    assert index.get("hash") is mirror
    assert index.get("hash", Key("default", "etcd")) is mirror
    index.update(mirror, None)
    assert index.get("hash", Key("default", "etcd")) is None
    index.update(forged, None)
    assert index.uids() == set()


@pytest.mark.parametrize(
    ("listed", "static", "connected", "in_an_outage"),
    [
        (pod("a"), False, Presence.PRESENT, Presence.UNKNOWN),
        (pod("a", phase="Succeeded"), False, Presence.GONE, Presence.GONE),
        (pod("a", deleted=True), False, Presence.TERMINATING, Presence.TERMINATING),
        (pod("other"), False, Presence.GONE, Presence.UNKNOWN),
        (pod("other"), True, Presence.UNKNOWN, Presence.UNKNOWN),
        (pod("m", mirrors="a-uid", deleted=True), False, Presence.UNKNOWN, Presence.UNKNOWN),
    ],
)
def test_only_proof_makes_a_pod_gone(listed, static, connected, in_an_outage):
    index = PodIndex([listed])
    assert index.presence("a-uid", current=True, static=static) is connected
    assert index.presence("a-uid", current=False, static=static) is in_an_outage


def test_every_way_to_a_claim_is_read():
    uses = [{"name": "named", "request": "a"}, {"name": "named", "request": "b"}, {"name": "old"}]
    claiming = pod(
        "a",
        spec={
            "resourceClaims": [
                {"name": "named", "resourceClaimName": "shared"},
                {"name": "old", "source": {"resourceClaimName": "from-1-30"}},
                {"name": "templated", "resourceClaimTemplateName": "t"},
                {"name": "unmade", "resourceClaimTemplateName": "t"},
            ],
            "initContainers": [{"name": "init", "resources": {"claims": [{"name": "templated"}]}}],
            "containers": [
                {"name": "main", "resources": {"claims": uses}},
                {"name": "side", "resources": {"claims": [{"name": "unmade"}]}},
            ],
        },
        resourceClaimStatuses=[{"name": "templated", "resourceClaimName": "a-x7"}],
        extendedResourceClaimStatus={
            "resourceClaimName": "a-extended",
            "requestMappings": [
                {"containerName": "side", "resourceName": "example.com/x", "requestName": "r0"}
            ],
        },
    )
    assert claim_names(claiming) == ["shared", "from-1-30", "a-x7", "a-extended"]
    assert requests_used(claiming, "init") == {"a-x7": {""}}
    assert requests_used(claiming, "main") == {"shared": {"a", "b"}, "from-1-30": {""}}
    assert requests_used(claiming, "side") == {"a-extended": {"r0"}}


def test_a_request_includes_its_subrequests_and_no_others():
    assert includes({"gpu"}, "gpu/large")
    assert includes({""}, "nic")
    assert not includes({"gpu"}, "nic")
    assert not includes({"gpu/small"}, "gpu/large")
