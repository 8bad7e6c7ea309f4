"""Usage as plain data, which is also the command's JSON. No I/O."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bayplan.cli.top.reading import NodeUsage
from bayplan.common.kube.client import Json
from bayplan.node.usage.records import CPU, HolderUsage


def top_data(nodes: Sequence[NodeUsage], namespace: str | None) -> Json:
    now = time.time()
    holders = [
        (node.name, holder)
        for node in nodes
        for holder in node.holders
        if namespace in (None, holder.namespace)
    ]
    holders.sort(key=lambda each: (each[1].namespace, each[1].pod, each[1].container, each[1].id))
    by_namespace = defaultdict(list)
    for node, holder in holders:
        by_namespace[holder.namespace].append((node, holder))
    return {
        "holders": [_holder(node, holder, now) for node, holder in holders],
        "namespaces": [_totals(name, of_it) for name, of_it in by_namespace.items()],
        "stranded": [
            {"node": node.name, "resource": resource, "count": count}
            for node in nodes
            for resource, count in node.stranded.items()
        ],
    }


def _holder(node: str, usage: HolderUsage, now: float) -> Json:
    return {
        "node": node,
        "namespace": usage.namespace,
        "pod": usage.pod,
        "container": usage.container,
        "resource": usage.resource,
        "id": usage.id,
        "memory_bytes": usage.memory_bytes,
        "memory_used_bytes": usage.memory_used_bytes,
        "busy": None if usage.busy is None else round(usage.busy, 3),
        "idle_seconds": None if usage.idle_since is None else max(int(now - usage.idle_since), 0),
        "unmeasured": usage.unmeasured,
    }


class _Part(NamedTuple):
    """A card, or a share of one."""

    cards: float
    memory_bytes: int | None
    idle: bool


def _gpu_parts(holders: Iterable[tuple[str, HolderUsage]]) -> list[_Part]:
    """Each once, however many containers use it. It is idle only if they all are."""
    parts: dict[tuple[str, str, str], _Part] = {}
    for node, each in holders:
        if each.resource == CPU or not each.amount:
            continue
        total = sum(each.shares.values())
        own: dict[str, tuple[float, int | None]] = {
            share: (each.amount * size / total, size) for share, size in each.shares.items()
        }
        for share, (cards, size) in (own or {"": (each.amount, each.memory_bytes)}).items():
            before = parts.get(key := (node, each.id, share))
            parts[key] = _Part(cards, size, bool(each.idle_since) and (not before or before.idle))
    return list(parts.values())


def _totals(namespace: str, on_nodes: Sequence[tuple[str, HolderUsage]]) -> Json:
    holders, parts = [each for _, each in on_nodes], _gpu_parts(on_nodes)
    gpus = [each for each in holders if each.resource != CPU]
    cpus = [each for each in holders if each.resource == CPU]
    return {
        "namespace": namespace,
        "pods": len({each.uid for each in holders}),
        "gpus": _sum(each.cards for each in parts) or 0,
        "gpus_busy": _sum(each.busy for each in gpus),
        "gpus_idle": _sum(each.cards for each in parts if each.idle) or 0,
        "gpu_memory_bytes": _sum(each.memory_bytes for each in parts),
        "gpu_memory_used_bytes": _sum(each.memory_used_bytes for each in gpus),
        "cpus": int(sum(each.amount for each in cpus)),
        "cpus_busy": _sum(each.busy * each.amount for each in cpus if each.busy is not None),
        "cpus_idle": int(sum(each.amount for each in cpus if each.idle_since)),
    }


def _sum(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return round(sum(known), 3) if known else None
