"""What a GPU's driver must be able to say, for its use to be measured."""

from collections.abc import Mapping
from typing import Protocol

from bayplan.node.containers.cgroups import Container

Processes = Mapping[int, Container]
"""The container of each process that is of interest, by its id in this PID namespace."""


class MeterError(Exception):
    """A card cannot be measured. The message says why, for an operator."""


class Meter(Protocol):
    """Measures one card. Every call may block in the driver, and raise MeterError."""

    def memory(self, processes: Processes) -> dict[Container, int] | None:
        """Bytes, and never more than is certain. None for a card with no memory of its own."""

    def busy(self, processes: Processes) -> dict[Container, float] | None:
        """Each container's part of the card's time since the last call. None at the first."""

    def close(self) -> None: ...
