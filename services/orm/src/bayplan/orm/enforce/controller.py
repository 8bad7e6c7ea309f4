"""What a controller is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from bayplan.orm.state.records import Confinement


@dataclass(frozen=True, kw_only=True)
class CpuLayout:
    """The state at one moment, in a form that another thread can read."""

    shared: Confinement
    by_id: Mapping[str, Confinement]
    """For the containers of pods that have a record."""
    by_cpus: Mapping[str, Mapping[frozenset[int], Confinement]]
    """For every pod that this node is known to have: its containers' own cpusets."""
    held: Mapping[str, frozenset[int]]
    """Each pod's exclusive CPUs, by UID."""
    exclusive: frozenset[int]
    """All of those."""
    interrupts: Mapping[str, frozenset[int]] | None
    """By PCI address, the CPUs that take a device's interrupts. None if they are not steered."""
    unaided: bool
    """Whether containers may have started without the ORM since the last pass."""


@dataclass(frozen=True, kw_only=True)
class PassOutcome:
    """What a controller could not do. Each value is a sentence for the report."""

    failures: Mapping[str, str] = field(default_factory=dict)
    """By pod UID: why its placement is not in force."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """By pod UID: a limit that nobody can mend."""
    faults: tuple[str, ...] = ()
    """Trouble with the node, which needs an operator."""


class HostController(Protocol):
    """Keeps one kind of the host's settings in step with the state. Its methods block."""

    def apply(self, layout: CpuLayout) -> PassOutcome:
        """Change whatever differs from the layout. It is called again and again."""

    def stand_down(self) -> None:
        """Undo what would hinder another manager, even if an earlier process did it.

        Raises OSError.
        """
