"""Tests in an emulated machine with two NUMA nodes and cgroup v2."""
