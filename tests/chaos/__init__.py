"""Faults under pod churn, judged by a checker that reads containers and cgroups: `make chaos`."""
