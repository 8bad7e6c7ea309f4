"""`bayplan align`: rewrites workloads to claim their CPUs beside their devices.

A workload that ran before must run afterwards, or be left alone with the reason.

`rewriting` goes through a file's workloads, and `patching` changes only the lines that differ.
For each pod template, `objections` says what rules it out, and `claims` drafts the claims with a
given number of *parts*, each of which is on one NUMA node. `choosing` tries drafts on the `fleet`,
fewest parts first, for as many pods as `scaling` counts. `carrying` keeps what depended on a limit
that is removed, or on how the workload is applied.
"""
