"""One resource of the inventory: a name, a source, and what is added to the source's devices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, NamedTuple

from bayplan.common.flags import Interval, matching
from bayplan.hardware.device import Device, Door
from bayplan.hardware.inventory.digests import source_digest
from bayplan.hardware.inventory.network import Network
from bayplan.hardware.inventory.remedy import Remedy
from bayplan.hardware.inventory.shares import MAX_SIZES, MIB, parse_size, share_suffix, size_text
from bayplan.hardware.source import Source

MAX_REPLICAS = 100_000
MAX_MEMBERS = 16
Selector = Mapping[str, tuple[str, ...]]
"""Each label must have one of its values; "*" stands for any."""

_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(
        key in labels and (labels[key] in values or "*" in values)
        for key, values in selector.items()
    )


def parse_domain(text: str) -> str:
    if len(text) > 244 or not _DOMAIN.fullmatch(text):
        raise ValueError(f"{text[:80]!r} must be a lower-case DNS name, such as example.com")
    return text


def parse_resource_name(text: str) -> str:
    domain, slash, name = text.partition("/")
    if not slash:
        raise ValueError(f"{text[:80]!r} needs a domain; write it like example.com/{text[:80]}")
    if parse_domain(domain).endswith("kubernetes.io") or domain.startswith("requests."):
        raise ValueError(f"Kubernetes keeps the domain {domain} for itself; use your own")
    if not re.fullmatch("[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?", name):
        raise ValueError(
            f"{name[:80]!r} must be at most 63 letters, digits, '-', '_' and '.', "
            "with a letter or digit at each end"
        )
    return text


_parse_variable = matching("[!-<>-~]+", "cannot name a variable; leave out spaces and '='")
_parse_attribute_name = matching(
    f"({_DOMAIN.pattern}/)?[A-Za-z_][A-Za-z0-9_]{{0,31}}",
    "must be at most 32 letters, digits and '_', like myName",
)


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A command that tells whether a device is healthy."""

    command: tuple[str, ...]
    """Run for each device; exit status 0 is healthy. {id}, {path} and {<attribute>} are filled."""
    interval: Interval = 10.0
    """The pause between runs."""
    timeout: Interval = 2.0
    """A run that takes longer is killed, and has failed."""

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("the command is empty")


class ResourceName(NamedTuple):
    """One name under which pods may ask for a resource's devices."""

    name: str
    class_name: str
    share: int = 0
    """The bytes of a device's memory that it stands for; 0 for the whole device."""


@dataclass(frozen=True, kw_only=True)
class ResourceKeys:
    """What the inventory says of a resource, apart from its source."""

    name: Annotated[str, parse_resource_name]
    """What pods ask for: example.com/serial."""
    expose: Door = "device-plugin"
    """How pods get it."""
    replicas: int = 1
    """How many holders may share each device."""
    shares: tuple[Annotated[int, parse_size], ...] = ()
    """Sizes in which each device's memory is offered too: 10Gi is asked for as <name>-10gi."""
    memory: Annotated[int, parse_size] = 0
    """How much of each device's memory may be shared out, where that is not all that it reports."""
    together: tuple[Annotated[str, parse_resource_name], ...] = ()
    """In place of a source: one device of each of these resources, the nearest on PCIe."""
    env: Mapping[Annotated[str, _parse_variable], str] = field(default_factory=dict)
    """Variables for the container. {id}, {path} and {<attribute>} are filled."""
    attributes: Mapping[Annotated[str, _parse_attribute_name], object] = field(default_factory=dict)
    """Added to each device: text, whole numbers, true or false."""
    probe: Probe | None = None
    """A health check."""
    network: Network | None = None
    """Moves each device's network interface into its pod."""
    node_selector: Selector = field(default_factory=dict)
    """Only nodes with these labels offer it."""
    device_class: Annotated[str, parse_domain] = ""
    """The DeviceClass of a DRA resource, in place of <name>.<domain>."""
    extended_resource: bool = True
    """Whether pods may also ask for a DRA resource by its name in `limits`, with no claim."""
    on_loss: Remedy = field(default_factory=Remedy)
    """What is done about a pod whose device is gone or unhealthy, or has been plugged in again."""
    expect: int = 0
    """A node with fewer healthy devices than this needs attention. Replicas do not count."""

    def __post_init__(self) -> None:
        if not 1 <= self.replicas <= MAX_REPLICAS:
            raise ValueError(
                f"replicas must be from 1 to {MAX_REPLICAS:,}, not {self.replicas:,}: "
                "kubelet takes a list of at most 4 MiB"
            )
        if self.network and self.expose != "dra":
            raise ValueError("only the DRA driver moves an interface; add expose: dra")
        if self.network and self.replicas > 1:
            raise ValueError("an interface can be in only one pod; remove replicas or network")
        if self.expose == "dra" and not _DOMAIN.fullmatch(self.class_name):
            raise ValueError(
                f"{self.class_name!r} cannot name a DeviceClass; "
                "use a lower-case name without '_', or set deviceClass"
            )
        if (self.shares or self.together) and self.expose != "dra":
            raise ValueError(f"{'shares' if self.shares else 'together'} needs expose: dra")
        if self.shares or self.memory:
            self._check_shares()
        if self.together and not 2 <= len(self.together) <= MAX_MEMBERS:
            raise ValueError(f"together takes from 2 to {MAX_MEMBERS} names, which may repeat")

    def _check_shares(self) -> None:
        if not self.shares:
            raise ValueError("memory says what may be shared out, so it needs shares")
        if self.replicas > 1:
            raise ValueError("keep either replicas or shares: a replica has no limit on its memory")
        if not len(self.shares) == len(set(self.shares)) <= MAX_SIZES:
            raise ValueError(f"shares takes at most {MAX_SIZES} sizes, each once")
        if self.memory and max(self.shares) > self.memory:
            raise ValueError(f"a share of {size_text(max(self.shares))} is more than the memory")
        for name, class_name, share in self.names[1:]:
            # An entry in a slice has 63 characters for the name, the device's id and the size.
            short = min(len(self.name.partition("/")[2]), 16) + len(size_text(share)) <= 21
            if not (short and _DOMAIN.fullmatch(class_name) and len(name.partition("/")[2]) < 64):
                raise ValueError(f"{name} is too long; shorten the name, or use whole Gi")

    @property
    def names(self) -> list[ResourceName]:
        """Its own name, then those of its shares."""
        return [ResourceName(self.name, self.class_name), *map(self.share_name, self.shares)]

    def share_name(self, size: int) -> ResourceName:
        suffix = share_suffix(size)
        domain, _, name = self.name.partition("/")
        if self.device_class:
            name, _, domain = self.device_class.partition(".")
        return ResourceName(self.name + suffix, f"{name}{suffix}.{domain}".rstrip("."), size)

    def memory_of(self, device: Device) -> int:
        """The bytes that the device's shares draw on; 0 if it has none, or that is not known."""
        total, kept = (device.attributes.get(k, 0) for k in ("memoryBytes", "reservedMemoryBytes"))
        reported = total - kept if isinstance(total, int) and isinstance(kept, int) else 0
        known = [size for size in (self.memory, reported) if isinstance(size, int) and size > 0]
        return min(known, default=0) // MIB * MIB if self.shares else 0

    @property
    def class_name(self) -> str:
        domain, _, name = self.name.partition("/")
        return self.device_class or f"{name}.{domain}"


@dataclass(frozen=True, kw_only=True)
class Resource(ResourceKeys):
    """Offers the devices that one source finds, under one name that pods ask for."""

    source: Source
    place: str = field(default="", compare=False)
    """The file and line that define it."""
    may_overlap: bool = False
    """Sharing hardware is only warned of, as generic-device-plugin allows it."""

    @cached_property
    def source_digest(self) -> str:
        """Changes with any edit of the source's keys."""
        return source_digest(self.source)
