"""A real, throwaway Kubernetes cluster.

A *sandbox* is a control plane and one or more nodes. Each of those is a set of `Namespaces` with
cgroups of its own, whose first process (`init`) runs *daemons* such as kubelet on request. The
first node shares the control plane's network; each other node hangs on a bridge (`network`).

`boot.up` lays the files out, launches the control plane and then the nodes, and starts the
services. `Sandbox` is the handle on the result, and `nodes` starts and reboots a node.
"""
