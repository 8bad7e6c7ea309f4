"""The waits that kubelet's periodic sync would stretch to a minute or more."""

from collections.abc import Iterator
from statistics import median

from benchmarks.harness import Options, Result
from testkit import waits

ROUNDS = 5
KUBELET_TICK = 1.0
"""Kubelet learns that a container has ended by a poll, once in so many seconds."""


def measure(options: Options) -> Iterator[Result]:
    rounds = range(1 if options.quick else ROUNDS)
    with waits.sandbox() as node:
        replaced = [
            [waits.replacement_after_forced_deletion(node, door) for door in waits.DOORS]
            for _ in rounds
        ]
        dra, plugin = map(median, zip(*replaced, strict=True))
        yield Result(
            name="waits: a replacement runs, from its DRA holder's forced deletion, p50",
            measured=dra,
            unit="s",
            baseline=plugin,
            baseline_name="the device plugin",
            at_most=1 + KUBELET_TICK / plugin,
        )
        for service in waits.TEMPLATES:
            yield Result(
                name=f"waits: a pod bound meanwhile runs, from the start of {service}, p50",
                measured=median(waits.start_after_return(node, service) for _ in rounds),
                unit="s",
                at_most=5,
            )
        waits.mount_inventory(node)
        yield Result(
            name="waits: an edit of the inventory's ConfigMap is in the slices, p50",
            measured=median(waits.offer_after_edit(node, each + 1) for each in rounds),
            unit="s",
            at_most=2,
        )
