"""A kit for Dynamic Resource Allocation (DRA) drivers.

    slice     A ResourceSlice: the devices of one node that the scheduler may allocate.
    class     A DeviceClass: the name under which a claim asks for a kind of device.
    claim     A ResourceClaim. The scheduler writes the devices that it chose into its status.
    prepare   Kubelet's call before it starts a claim's first pod; unprepare follows the last.
    features  The optional parts of the DRA API that this cluster has switched on.

A driver implements `driver.Driver`: which devices and classes it has, and how to prepare a claim.
`helper.Helper` does the rest. It finds the API's version, registers with kubelet, answers every
version of kubelet's protocols, and keeps the slices and classes published.

    helper = Helper(kube, name="dra.example.com", node_name=node, kubelet_dir=folder)
    async with helper.serving(driver, readiness, leading=leading):
        ...  # driver.prepare(refs) reads its claims with helper.claims.allocated(refs)
"""
