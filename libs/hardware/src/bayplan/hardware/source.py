"""What a source of devices is.

A source is a frozen dataclass whose fields are its keys in the inventory (see `binding`), with a
`scan` method. Yours is found by its entry point in the group `bayplan.sources`.
"""

import dataclasses
import importlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast, runtime_checkable

from bayplan.hardware.device import Device
from bayplan.hardware.host import Host

if TYPE_CHECKING:
    from bayplan.common.kube.client import KubeClient

ENTRY_POINT_GROUP = "bayplan.sources"
BUILT_IN = ("paths", "usb", "pci", "net", "cdi", "nvml", "count")


class NotKnownYetError(Exception):
    """Raised by a scan that cannot tell yet. Nothing is advertised, not even a zero."""


class Source(Protocol):
    """Finds one kind of device."""

    def scan(self, host: Host) -> Iterable[Device]:
        """The devices that are there now. It runs in a thread, so it may block."""


@dataclass(frozen=True)
class Surroundings:
    """What the service gives to a source's `watch`."""

    client: "KubeClient | None" = None
    node_name: str = ""
    sysroot: Path = Path("/")
    state_dir: Path | None = None
    in_use: Callable[[], Mapping[str, str] | None] = lambda: None
    """The hardware that pods hold or could be given now, each with the reason; None if unknown."""


@runtime_checkable
class Watching(Protocol):
    """For a source with news that no folder shows."""

    def watch(self, surroundings: Surroundings) -> AsyncIterator[object]:
        """Each new value brings a scan, which finds it in `host.news`."""


@runtime_checkable
class Preparing(Protocol):
    """For hardware that a DRA claim sets up. Both hooks must be idempotent, and are timed."""

    parameters: ClassVar[type[Any]]
    """A dataclass or msgspec Struct that the claim's opaque parameters must fit."""

    async def prepare(self, device: Device, parameters: Any) -> Mapping[str, str] | None:
        """May return more variables for the container."""

    async def unprepare(self, device: Device) -> None:
        """After an error the device is withheld until a later call succeeds."""


def source_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]


def find_source(name: str) -> type[Source] | None:
    """Imports it on first use. Raises ValueError for one that is installed but broken."""
    if name in BUILT_IN:
        module = importlib.import_module(f"bayplan.hardware.sources.{name}")
        return cast(type[Source], getattr(module, name.title()))
    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            found = point.load()
        except Exception as error:
            raise ValueError(f"cannot load the source {point.value}: {error!r}") from error
        if not (hasattr(found, "scan") and dataclasses.is_dataclass(found)):
            raise ValueError(f"the source {point.value} must be a dataclass with a scan method")
        return cast(type[Source], found)
    return None
