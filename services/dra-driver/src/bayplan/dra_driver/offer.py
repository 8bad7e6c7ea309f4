"""The catalog's devices under the names and attributes that DRA allows. No I/O."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import xxhash

from bayplan.dra.publish.slices import CounterSets
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.division import groups_of, share_problems
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.inventory.shares import GIB, MIB, size_text
from bayplan.node.ledger.records import DeviceKey

RESOURCE_ATTRIBUTE = "resource"
MULTUS_ID, MULTUS_RESOURCE = "k8s.cni.cncf.io/deviceID", "k8s.cni.cncf.io/resourceName"
MEMORY_CAPACITY = "memory"
GROUP_SUFFIX = "-t"
STANDARD_DOMAIN = "resource.kubernetes.io"
MAX_ATTRIBUTES = 31
"""The API allows 32, and the capacity of a device with replicas or shares takes one."""
MAX_TEXT_BYTES = 64
MAX_LISTED_REPLICAS = 1024
"""Of one device. Each is an entry in a slice, and no node runs so many pods."""
_STANDARD = ("pcieRoot", "pciBusID")
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_ATTRIBUTE_NAME = re.compile(
    rf"((?=[^/]{{1,63}}/){_LABEL}(\.{_LABEL})*/)?[A-Za-z_][A-Za-z0-9_]{{0,31}}"
)
_PART = re.compile("-(?:r|x[0-9]+n|([0-9]+)([gm]))[0-9]+$")
"""The suffix of an entry that is a part of a device; see `publish.entries`."""


class Requirement:
    """What the offer must know about a kind of set-up. `steps.step.Step` has the rest."""

    name: str
    """Stored with each claim, so it never changes."""

    def applies(self, resource: Resource) -> bool:
        """Whether the resource's devices need it."""
        raise NotImplementedError

    def obstacle(self, resource: Resource, device: Device) -> str:
        """Why this node cannot set the device up, which keeps new claims off it; else empty."""
        return ""

    def attributes(self, resource: Resource, device: Device) -> Iterator[tuple[str, Attribute]]:
        """What it adds to a device's attributes, whether or not it applies to that resource."""
        return iter(())

    def parameters(self, resource: Resource) -> type | None:
        """The schema of a claim's opaque parameters. Of a resource's steps, the first's holds."""
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Offered:
    """One physical device, as the scheduler and Prepare see it."""

    name: str
    resource: Resource
    device: Device
    attributes: Mapping[str, Attribute]
    fault: str = ""
    """Why it is unhealthy: its own fault, a failed clean-up, or the reason that it is withheld."""
    withheld: str = ""
    """Why not even its holders may have its device nodes: another device's holder has them."""
    cordon: str | None = None
    """Why an operator took it out of service. Its holders keep it."""
    steps: tuple[str, ...] = ()
    """The names of the steps that set it up."""
    schema: type | None = None
    """What a claim's opaque parameters must fit; None if it takes none."""

    @property
    def obstacle(self) -> str:
        """Why no new claim may have it; empty when one may."""
        cordoned = "" if self.cordon is None else f"it is cordoned: {self.cordon}".rstrip(": ")
        return self.fault or cordoned

    @property
    def loss(self) -> str:
        """Why its holders cannot rely on it; empty when they can."""
        return self.withheld if self.device.still_works else self.fault

    @property
    def key(self) -> DeviceKey:
        return DeviceKey(self.resource.name, self.device.id)

    @property
    def replicas(self) -> int:
        return self.resource.replicas

    @property
    def memory(self) -> int:
        """The bytes that its shares draw on; 0 if it has none."""
        return self.resource.memory_of(self.device)

    @property
    def total(self) -> int:
        """The size of its counter: bytes where it has shares, and otherwise replicas."""
        return self.memory or self.replicas

    def amount(self, replicas: int = 1, memory: int = 0) -> int:
        """What a holder takes of the counter. One from before a change of unit takes it all."""
        if total := self.memory:
            return memory or total
        return self.replicas if memory else replicas

    @property
    def replica_names(self) -> list[str]:
        numbers = range(min(self.replicas, MAX_LISTED_REPLICAS))
        return [replica_name(self.name, number) for number in numbers]


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """Devices that a resource with `together` offers as one."""

    name: str
    resource: Resource
    members: tuple[Offered, ...]

    @property
    def id(self) -> str:
        return "+".join(each.device.id for each in self.members)

    @property
    def attributes(self) -> dict[str, Attribute]:
        """Those that all of the members have alike, such as their NUMA node."""
        first, *others = (each.attributes for each in self.members)
        alike = {n: v for n, v in first.items() if all(each.get(n) == v for each in others)}
        # Multus attaches one device for each entry, which must be the network card.
        every = (first, *others)
        card = next((each for each in every if str(each.get("class")).startswith("02")), first)
        alike |= {name: card[name] for name in (MULTUS_ID, MULTUS_RESOURCE) if name in card}
        return asked_for_as(self.resource.name, alike | {"id": attribute_text(self.id)})

    @property
    def obstacle(self) -> str:
        return next((f"{m.device.label}: {m.obstacle}" for m in self.members if m.obstacle), "")


@dataclass(frozen=True)
class Offer:
    """The devices that this node has for DRA at one moment."""

    devices: Mapping[str, Offered] = field(default_factory=dict)
    """By name, in the catalog's order."""
    retired: Mapping[str, Offered] = field(default_factory=dict)
    """Gone from the catalog but still held, as last seen."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """`Resource.source_digest` of each resource whose devices are known, by its name."""
    problems: tuple[str, ...] = ()
    groups: Mapping[str, Group] = field(default_factory=dict)
    """By name, nearest first."""

    def find(self, name: str) -> Offered | None:
        """By the name of the device or of any of its replicas or shares."""
        name = physical_name(name)
        return self.devices.get(name) or self.retired.get(name)


def device_name(resource: str, device_id: str) -> str:
    """A DNS label that depends on nothing else, so that no neighbour's arrival can change it."""
    kind = _label(resource.rpartition("/")[2])[:16].strip("-")
    digest = xxhash.xxh3_64_hexdigest(f"{resource}\0{device_id}".encode(errors="surrogatepass"))[:8]
    return "-".join(filter(None, [kind, _label(device_id)[-30:].strip("-"), digest]))


def replica_name(name: str, number: int) -> str:
    """A replica's name. The first has the device's own, so changing `replicas` renames nothing."""
    return f"{name}-r{number}" if number else name


def share_name(name: str, size: int, copy: int) -> str:
    """A share's name has its size, which therefore outlasts an edit and a lost record."""
    return f"{name}-{size_text(size)[:-1].lower()}{copy}"


def share_size(name: str) -> int:
    """The bytes that a slice's entry stands for; 0 if it is not a share."""
    part = _PART.search(name)
    return int(part[1]) * (GIB if part[2] == "g" else MIB) if part and part[1] else 0


def physical_name(name: str) -> str:
    """The name of the device that a slice's entry stands for."""
    return _PART.sub("", name)


def asked_for_as(resource: str, attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    """The attributes of an entry that pods ask for by another name than its device's."""
    names = [RESOURCE_ATTRIBUTE, *attributes.keys() & {MULTUS_RESOURCE}]
    return {**attributes, **dict.fromkeys(names, attribute_text(resource))}


def attribute_text(text: str) -> str:
    """The text, cut to the API's limit if need be. It then ends in a hash, to stay distinct."""
    raw = text.encode(errors="replace")
    if len(raw) <= MAX_TEXT_BYTES:
        return raw.decode()
    head = raw[: MAX_TEXT_BYTES - 9].decode(errors="ignore")
    return f"{head}-{xxhash.xxh3_64_hexdigest(raw)[:8]}"


def build_offer(
    catalog: Catalog,
    *,
    withheld: Mapping[DeviceKey, str],
    unclean: Mapping[DeviceKey, str] = MappingProxyType({}),
    held: Collection[str] = (),
    before: Offer | None = None,
    steps: Sequence[Requirement] = (),
    share_obstacle: str = "",
) -> Offer:
    """The offer for this catalog. A `held` device that is only in `before` becomes retired.

    `share_obstacle` is why no GPU's shares could be enforced, and so are not offered.
    """
    devices: dict[str, Offered] = {}
    problems: dict[str, None] = {}
    for entry in catalog.entries.values():
        resource = entry.resource
        if share_obstacle and resource.shares and any(map(_may_be_gpu, entry.devices or ())):
            problems[f"{resource.name} is offered only whole: {share_obstacle}"] = None
            resource = replace(resource, shares=())
        else:
            problems |= dict.fromkeys(f"{resource.name}: {each}" for each in share_problems(entry))
        needed = [step for step in steps if step.applies(resource)]
        schema = next(filter(None, (step.parameters(resource) for step in needed)), None)
        for found in entry.devices or ():
            device = found
            for obstacle in filter(None, (step.obstacle(resource, found) for step in needed)):
                problems[f"{resource.name} is not offered: {obstacle}"] = None
                device = device.with_fault(device.fault or obstacle, still_works=True)
            attributes: dict[str, Attribute] = {}
            for name, value in _attributes(resource, device):
                if reason := _objection(name, value, attributes):
                    problems[f"{resource.name}: attribute {name[:80]!r} is left out: {reason}"] = (
                        None
                    )
                else:
                    attributes[name] = attribute_text(value) if isinstance(value, str) else value
            for name, value in (pair for s in steps for pair in s.attributes(resource, device)):
                if not _objection(name, value, attributes):
                    attributes[name] = attribute_text(value) if isinstance(value, str) else value
            name = device_name(resource.name, device.id)
            key = DeviceKey(resource.name, device.id)
            closed = withheld.get(key, "")
            devices[name] = Offered(
                name=name,
                resource=resource,
                device=device,
                attributes=attributes,
                fault=device.fault or unclean.get(key) or closed,
                withheld=closed,
                cordon=entry.cordons.get(device.id),
                steps=tuple(step.name for step in needed),
                schema=schema,
            )
    gone = (before.find(name) for name in held if name not in devices) if before else ()
    origins = {
        name: entry.resource.source_digest
        for name, entry in catalog.entries.items()
        if entry.devices is not None
    }
    retired = {each.name: each for each in gone if each}
    groups, left_out = _publishable(list(_groups(catalog, devices)))
    return Offer(devices, retired, origins, (*problems, *left_out), groups)


def _may_be_gpu(device: Device) -> bool:
    return "uuid" in device.attributes or "pciBusID" in device.attributes


def _groups(catalog: Catalog, devices: Mapping[str, Offered]) -> Iterator[Group]:
    for resource in (each.resource for each in catalog.entries.values() if each.resource.together):
        for group in groups_of(resource, catalog.entries.values()):
            members = tuple(devices[device_name(each.resource, each.device.id)] for each in group)
            name = device_name(resource.name, "+".join(each.device.id for each in members))
            yield Group(name=name + GROUP_SUFFIX, resource=resource, members=members)


def _publishable(groups: Sequence[Group]) -> tuple[dict[str, Group], list[str]]:
    """The groups that a slice can hold, by name, and what to say of the others."""
    sets = CounterSets()
    kept = {each.name: each for each in groups if sets.join(m.name for m in each.members)}
    totals = Counter(each.resource.name for each in groups)
    lost = Counter(each.resource.name for each in groups if each.name not in kept)
    return kept, [
        f"{name}: {number} of its {totals[name]} groups cannot be offered, since their members "
        "are in groups with too many other devices for Kubernetes to count; use fewer devices, "
        "or fewer resources with `together`"
        for name, number in lost.items()
    ]


def _attributes(resource: Resource, device: Device) -> Iterator[tuple[str, Attribute]]:
    """The device's attributes, most needed first, since only so many fit."""
    yield RESOURCE_ATTRIBUTE, resource.name
    yield "id", device.id
    if device.numa_node is not None and device.numa_node >= 0:
        yield NUMA_NODE_ATTRIBUTE, device.numa_node
    for name in _STANDARD:
        if name in device.attributes:
            yield f"{STANDARD_DOMAIN}/{name}", device.attributes[name]
    yield from (each for each in device.attributes.items() if each[0] not in _STANDARD)


def _objection(name: str, value: object, taken: Collection[str]) -> str:
    if name in taken:
        return "the driver sets it"
    if len(taken) >= MAX_ATTRIBUTES:
        return f"a device has at most {MAX_ATTRIBUTES}"
    if not _ATTRIBUTE_NAME.fullmatch(name):
        return "a name is at most 32 letters, digits and '_', after an optional domain/"
    if not (isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64)):
        return "a value is text, a 64-bit whole number, true or false"
    return ""


def _label(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())
