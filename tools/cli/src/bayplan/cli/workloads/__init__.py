"""Reads the workloads in files of manifests, for `plan` and `align`.

A *workload* is an object that makes pods: a Pod, a Deployment, a PyTorchJob. A *manifest* is one
pod that a workload would make, with the claims that it names.
"""
