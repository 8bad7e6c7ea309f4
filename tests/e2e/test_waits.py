"""No pod and no edit waits for kubelet's periodic sync. `make bench` has the targets."""

import os

import pytest

from testkit import waits

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a CPU claim needs two")
NEVER = "1h"


@pytest.fixture(scope="module")
def node():
    """Its kubelet has no periodic sync to speak of, so whatever relied on one would time out."""
    with waits.sandbox(kubelet_config={"syncFrequency": NEVER}) as node:
        yield node


@pytest.mark.slow
@pytest.mark.parametrize("door", waits.DOORS)
def test_a_replacement_follows_a_holder_that_was_deleted_by_force(node, door):
    waits.replacement_after_forced_deletion(node, door)
    assert "PrepareRefused" not in node.kubectl("get", "events")


@pytest.mark.parametrize("service", [pytest.param("dra-driver", marks=pytest.mark.slow), "orm"])
def test_a_pod_that_was_bound_while_its_driver_was_away_starts_at_its_return(node, service):
    waits.start_after_return(node, service)


def test_an_edit_of_the_config_map_is_offered(node):
    waits.mount_inventory(node)
    for count in (1, 2):
        waits.offer_after_edit(node, count)
