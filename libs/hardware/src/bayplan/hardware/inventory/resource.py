"""One resource of the inventory: a name, a source, and what is added to the source's devices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, cast

from bayplan.common.flags import Interval
from bayplan.hardware.device import Attribute, Door
from bayplan.hardware.inventory.digests import source_digest
from bayplan.hardware.inventory.network import Network
from bayplan.hardware.inventory.remedy import Remedy
from bayplan.hardware.source import Source

MAX_REPLICAS = 100_000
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


def _parse_variable(text: str) -> str:
    if not re.fullmatch("[!-<>-~]+", text):
        raise ValueError(f"{text[:80]!r} cannot name a variable; leave out spaces and '='")
    return text


def _parse_attribute_name(text: str) -> str:
    if not re.fullmatch(f"({_DOMAIN.pattern}/)?[A-Za-z_][A-Za-z0-9_]{{0,31}}", text):
        raise ValueError(f"{text[:80]!r} must be at most 32 letters, digits and '_', like myName")
    return text


@dataclass(frozen=True, kw_only=True)
class Probe:
    command: tuple[str, ...]
    """Run for each device; exit status 0 is healthy. {id}, {path} and {<attribute>} are filled."""
    interval: Interval = 10.0
    """The pause between runs."""
    timeout: Interval = 2.0
    """A run that takes longer is killed, and has failed."""

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("the command is empty")


@dataclass(frozen=True, kw_only=True)
class ResourceKeys:
    """What the inventory says of a resource, apart from its source."""

    name: Annotated[str, parse_resource_name]
    """What pods ask for: example.com/serial."""
    expose: Door = "device-plugin"
    """How pods get it."""
    replicas: int = 1
    """How many holders may share each device."""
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

    @property
    def class_name(self) -> str:
        domain, _, name = self.name.partition("/")
        return self.device_class or f"{name}.{domain}"

    @property
    def own_attributes(self) -> Mapping[str, Attribute]:
        return cast(Mapping[str, Attribute], self.attributes)


@dataclass(frozen=True, kw_only=True)
class Resource(ResourceKeys):
    source: Source
    place: str = field(default="", compare=False)
    """The file and line that define it."""
    may_overlap: bool = False
    """Sharing hardware is only warned of, as generic-device-plugin allows it."""

    @cached_property
    def source_digest(self) -> str:
        """Changes with any edit of the source's keys."""
        return source_digest(self.source)
