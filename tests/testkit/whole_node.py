"""An inventory and a pod that give each of the five services something to do."""

import os

from bayplan.common.cpulist import format_cpulist
from testkit.sandbox import pod

# All but one CPU are reserved, so that the tests hold on a machine of any size.
*RESERVED_CPUS, EXCLUSIVE_CPU = sorted(os.sched_getaffinity(0))
WHOLE_CPU = {"cpu": "1", "memory": "32Mi"}
INVENTORY = f"""
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {{mode: all, reservedCpus: "{format_cpulist(RESERVED_CPUS)}"}}
resources:
  - {{name: example.com/zero, paths: [/dev/zero]}}
  - {{name: example.com/full, paths: [/dev/full], expose: dra}}
"""


def run_holder(node, name):
    """A running pod with the exclusive CPU, and a device through each door."""
    request = {"name": "full", "exactly": {"deviceClassName": "full.example.com"}}
    node.apply(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": "full"},
            "spec": {"devices": {"requests": [request]}},
        }
    )
    return node.run_pod(pod(name, limits={**WHOLE_CPU, "example.com/zero": 1}, claims=["full"]))
