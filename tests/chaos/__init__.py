"""Faults under pod churn, judged by a checker that reads containers and cgroups: `make chaos`.

The `stage` is two systemd nodes, each with made-up USB `sticks`. The `schedule` strikes them with
rounds of overlapping `faults`, while the `checker` holds the rules that must never break. After
each round all `views` of the cluster must agree again.
"""
