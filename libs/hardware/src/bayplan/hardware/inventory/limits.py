"""How many ids may be offered. An id is one replica of one device."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.resource import Resource

KUBELET_LIST_BYTES = 4 << 20
MAX_IDS = 250_000
"""On one node, of one resource or of all together."""
BYTES_AN_ID = 15
"""What an unhealthy id takes in kubelet's list, beside its text."""
BYTES_A_NUMA_NODE = 7


@runtime_checkable
class Fixed(Protocol):
    """A source that has no hardware and reads nothing of the host: a count."""

    def fixed_size(self) -> tuple[int, int]:
        """How many devices it is sure to have, and the length of all their ids."""


def digits_below(number: int) -> int:
    """The length of 0, 1, ..., number - 1, written out."""
    return number + sum(max(0, number - 10**power) for power in range(1, 10))


def list_problem(resource: Resource, devices: int, id_length: int, with_numa: int = 0) -> str:
    """Why the resource cannot have this many devices; empty if it can."""
    ids = devices * resource.replicas
    suffixes = 2 * (resource.replicas - 1) + digits_below(resource.replicas) - 1  # ::1, ::2, ...
    one_each = id_length + devices * BYTES_AN_ID + with_numa * BYTES_A_NUMA_NODE
    size = devices * suffixes + resource.replicas * one_each
    if ids > MAX_IDS:
        amount = f"more than {MAX_IDS:,} ids"
    elif size > KUBELET_LIST_BYTES and resource.expose == "device-plugin":
        amount = f"{ids:,} ids in {size / 2**20:.1f} MiB"
    else:
        return ""
    return (
        f"{resource.place}: the list of {resource.name} would have {amount}; "
        "kubelet takes at most 4 MiB, so lower replicas or split the resource"
    )


def total_problem(resource: Resource) -> str:
    return (
        f"{resource.place}: {resource.name} would bring the node to more than {MAX_IDS:,} ids; "
        "lower replicas or count"
    )


def refuse_too_many(resources: Iterable[Resource]) -> None:
    """Raises ConfigError for what is too much on any hardware. A scan finds the rest."""
    by_selector: Counter[frozenset[object]] = Counter()
    everywhere: frozenset[object] = frozenset()
    for resource in resources:
        if not isinstance(resource.source, Fixed):
            continue
        devices, id_length = resource.source.fixed_size()
        if problem := list_problem(resource, devices, id_length):
            raise ConfigError(problem)
        by_selector[frozenset(resource.node_selector.items())] += devices * resource.replicas
        selected = max((ids for each, ids in by_selector.items() if each), default=0)
        if by_selector[everywhere] + selected > MAX_IDS:
            raise ConfigError(total_problem(resource))
