"""The readers of slices and claims, on the forms that no supported API server gives by default."""

import msgspec
import pytest

from bayplan.common.kube.objects import AnyObject
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.slices import pools_of


def slice_of(*devices, generation=1):
    pool = {"name": "n", "generation": generation, "resourceSliceCount": 1}
    return msgspec.convert({"spec": {"driver": "d", "pool": pool, "devices": devices}}, AnyObject)


def test_an_old_generation_is_not_read_even_for_a_device_that_the_new_one_lacks():
    (pool,) = pools_of([slice_of({"name": "gone"}), slice_of({"name": "new"}, generation=2)])
    assert ([each.id.name for each in pool.devices], pool.fault) == (["new"], "")


@pytest.mark.parametrize(
    ("attributes", "node"),
    [
        ({"resource.kubernetes.io/numaNode": {"ints": [1, 0]}}, 1),
        ({"numa": {"int": 3}, "resource.kubernetes.io/numaNode": {"int": 0}}, 0),
        ({"dra.cpu/numaNodeID": {"string": "2"}}, 2),
        ({"numaNode": {"int": -1}}, None),
    ],
)
def test_a_numa_node_is_found_under_any_drivers_name(attributes, node):
    (pool,) = pools_of([slice_of({"name": "a", "attributes": attributes})])
    assert pool.devices[0].numa_node == node


def test_older_versions_read_as_v1_does():
    (pool,) = pools_of([slice_of({"name": "a", "basic": {"capacity": {"memory": "1Ki"}}})])
    assert pool.devices[0].capacity["memory"].value == 1024
    wish = {"deviceClassName": "c", "count": 2}
    old, new = (
        ResourceClaim.of({"devices": {"requests": [{"name": "r", **form}]}}).requests
        for form in (wish, {"exactly": wish})
    )
    assert old == new
    assert (new[0][0].name, new[0][0].count) == ("r", 2)


def test_a_claim_with_no_request_is_read_as_the_api_server_writes_it():
    written = b'{"spec": {"devices": {"requests": null}}}'
    assert msgspec.json.decode(written, type=ResourceClaim).requests == []
