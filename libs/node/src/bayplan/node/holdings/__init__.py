"""Who holds what on a node. No I/O.

A *holder* is a pod that has not finished; its *holdings* are its devices, exclusive CPUs and pinned
memory. No one source knows them all:

- kubelet lists every vendor's devices, but no pod UIDs and nothing that the ORM gave out;
- the ORM's report has CPUs and memory, and each door's report has its own devices;
- the API server's pods say which container gets which request of a claim.

`merge` joins these pod by pod, and `report` turns the result into a HoldingsReport. `from_reports`
gives that report to readers away from the node, with or without podresources. `counting` sums it.
"""
