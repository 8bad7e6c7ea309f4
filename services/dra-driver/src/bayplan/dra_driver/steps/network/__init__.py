"""Moves a claimed network interface into its pod, and gives it back as it was.

`step` decides in Prepare what the pod will get, and files that as an attachment. The pod has no
network namespace yet, so `sandboxes` hears of one from the runtime and has `attachments` make the
move. `links` and `rdma` speak netlink.
"""
