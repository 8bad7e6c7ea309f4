"""`bayplan plan` and `bayplan align`: what becomes of pods that are still in files.

Terms:

- A *workload* is an object that makes pods: a Pod, a Deployment, a PyTorchJob.
- A *manifest* is one pod that a workload would make, with the claims that it names.
- A *simulated node* stands in for the scheduler, kubelet and the ORM of one machine.

`workloads` finds the pod templates in the files, and `manifests` reads them. `dry_run` gives each
pod in turn its claims and devices (`devices`), then asks the planner that the ORM uses for its
CPUs. The simulated node is an empty machine, or a live one as its reports describe it
(`live_node`); `fit` tries pods on all of those.
`align` rewrites the same workloads to claim their CPUs, changing only those lines (`patching`).
"""
