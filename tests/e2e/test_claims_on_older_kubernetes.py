"""Mode claims on a release whose consumable capacity is off."""

import json

import pytest

from testkit.aligned import CPUS, inventory, offered
from testkit.sandbox import running_sandbox
from testkit.waiting import wait_for

pytestmark = pytest.mark.slow


def test_status_says_that_the_cluster_lacks_consumable_capacity():
    claims = inventory({"mode": "claims"})
    with running_sandbox(inventory=claims, services=["orm"], kubernetes="1.34.3") as node:

        def told():
            status = json.loads(node.run(["bayplan", "status", "--local", "-o", "json"]))
            return any("DRAConsumableCapacity" in item["message"] for item in status["attention"])

        wait_for(told)
        assert not offered(node, CPUS)
