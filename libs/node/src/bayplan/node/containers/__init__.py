"""Which containers exist on this node, by the kernel's cgroups.

A pod's status can be minutes late, and says nothing while kubelet or the API server is away. A
cgroup is made before its container's first process, and is empty after the last. Any process can
list and watch them through the host's /sys, with no capability.

`cgroups.Cgroups` reads them once, and `live.NodeContainers` follows them.
"""
