"""The ORM as the DRA driver cpus.bayplan.dev, so that the scheduler aligns CPUs with devices.

1. `driver` offers each NUMA node as a shareable device, with CPUs and memory as its capacities.
2. The scheduler allocates amounts of one to a claim, beside the claim's other devices.
3. Kubelet calls Prepare. The ORM chooses the CPUs (`decide.grants`) and saves the pod's record.
4. CreateContainer finds that record, as for any pod. `guard` stops a container that it misses.
"""
