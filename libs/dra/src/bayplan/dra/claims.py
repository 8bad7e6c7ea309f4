"""ResourceClaims: what they ask for, and what the scheduler has allocated to them. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, field
from msgspec.structs import replace

from bayplan.common.kube.objects import Fields, Key, KubeObject, Metadata, Quantity
from bayplan.common.quantity import parse_quantity, units
from bayplan.dra.selection import NodeSelector, Taint, Toleration
from bayplan.dra.slices import DeviceId
from bayplan.dra.versions import Json, ResourceHandle, exactly_of

UID = "[A-Za-z0-9][A-Za-z0-9.-]{0,127}"
"""The UIDs of claims that may be prepared. They are safe in file names and in CDI names."""


class RefusedError(Exception):
    """One claim cannot be prepared. The message reaches the pod's events."""


class Ref(Struct, frozen=True, order=True):
    """A claim or a pod."""

    namespace: str
    name: str
    uid: str

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


@dataclass(frozen=True, kw_only=True)
class Config:
    """One entry of opaque parameters."""

    parameters: Any
    origin: str
    """The word class or claim."""
    targeted: bool
    """Whether it names its requests, rather than applying to all of them."""


@dataclass(frozen=True, kw_only=True)
class AllocatedDevice:
    """One device that the scheduler chose."""

    request: str
    """Without the subrequest, as containers name it. Empty in Kubernetes 1.30."""
    pool: str
    device: str
    admin: bool = False
    share_id: str = ""
    consumed: Mapping[str, int]
    """Of a shareable device: how much of each capacity the claim has."""
    configs: tuple[Config, ...] = ()
    """Those that apply, weakest first."""
    driver: str = ""
    tolerations: tuple[Toleration, ...] = ()

    def tolerates(self, key: str) -> bool:
        """Whether its request tolerates the driver's NoSchedule taint with this key."""
        taint = Taint(key=f"{self.driver}/{key}", effect="NoSchedule")
        return any(each.tolerates(taint) for each in self.tolerations)


class _Selector(Fields, frozen=True):
    cel: dict[str, str] = field(default_factory=dict)


class _Amounts(Fields, frozen=True):
    requests: dict[str, Quantity] = field(default_factory=dict)


class Request(Fields, frozen=True):
    """What a request of a claim asks for, or one entry of its `firstAvailable`."""

    name: str = ""
    """Of such an entry: request/subrequest."""
    device_class_name: str = ""
    count: Annotated[int, Meta(ge=0)] = 1
    allocation_mode: str = ""
    admin_access: bool = False
    selectors: tuple[_Selector, ...] = ()
    capacity: _Amounts = field(default_factory=_Amounts)
    tolerations: tuple[Toleration, ...] = ()

    @property
    def expressions(self) -> tuple[str, ...]:
        return tuple(each.cel.get("expression", "") for each in self.selectors)

    @property
    def wants_all(self) -> bool:
        return self.allocation_mode == "All"


class Constraint(Fields, frozen=True):
    """Asks that some requests' devices all have the same value of an attribute, or each another."""

    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""

    @property
    def attribute(self) -> str:
        return self.match_attribute or self.distinct_attribute

    def covers(self, request: str) -> bool:
        names = self.requests
        return not names or request in names or request.partition("/")[0] in names


class _Wanted(Fields, frozen=True):
    requests: tuple[Json, ...] | None = None
    constraints: tuple[Constraint, ...] = ()


class _Spec(Fields, frozen=True):
    devices: _Wanted = field(default_factory=_Wanted)


class Result(Fields, frozen=True):
    """One device of an allocation, of any driver."""

    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None
    share_id: str | None = field(default=None, name="shareID")
    consumed_capacity: dict[str, Quantity] = field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()

    @property
    def device_id(self) -> DeviceId:
        return DeviceId(self.driver, self.pool, self.device)


class _Opaque(Fields, frozen=True):
    driver: str = ""
    parameters: Any = None


class _Config(Fields, frozen=True):
    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: _Opaque = field(default_factory=_Opaque)


class _Devices(Fields, frozen=True):
    results: tuple[Result, ...] = ()
    config: tuple[_Config, ...] = ()


class _Allocated(Fields, frozen=True):
    devices: _Devices = field(default_factory=_Devices)
    resource_handles: tuple[ResourceHandle, ...] = ()
    node_selector: NodeSelector | None = None


class _Consumer(Fields, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(Fields, frozen=True):
    allocation: _Allocated | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class ResourceClaim(KubeObject, frozen=True):
    """A claim, in any version of the API."""

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @classmethod
    def of(cls, spec: Any, name: str = "", namespace: str = "") -> "ResourceClaim":
        """An unallocated claim, such as a template makes. Raises ValueError for a faulty spec."""
        metadata = Metadata(name=name, namespace=namespace)
        return cls(metadata=metadata, spec=convert(spec, _Spec, strict=False))

    @property
    def requests(self) -> list[list[Request]]:
        """For each request, the choices that would satisfy it, best first."""
        return [list(_choices(each)) for each in self.spec.devices.requests or ()]

    @property
    def choices(self) -> list[Request]:
        """Every choice of every request."""
        return [each for choices in self.requests for each in choices]

    def check(self) -> None:
        """Raises ValueError for the common faults for which the API server would reject it."""
        names = Counter[str]()
        for request in self.spec.devices.requests or ():
            name, listed = str(request.get("name", "")), request.get("firstAvailable")
            names.update([name, *(each.name for each in _choices(request) if listed)])
            for written in listed or [exactly_of(request)]:
                if written.get("allocationMode") == "All" and float(written.get("count", 0)):
                    raise ValueError("allocationMode All takes no count")
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two requests are called {twice[0]}")
        named = {name for each in self.spec.devices.constraints for name in each.requests}
        if unknown := named - names.keys():
            raise ValueError(f"a constraint names {min(unknown)}, which is no request")
        for choice in self.choices:
            if (mode := choice.allocation_mode) not in ("", "ExactCount", "All"):
                raise ValueError(f"allocationMode is ExactCount or All, not {mode}")
            for amount in choice.capacity.requests.values():
                if parse_quantity(amount) < 0:
                    raise ValueError(f"{amount} is negative")

    def limited_to(self, classes: Collection[str]) -> "ResourceClaim":
        """The claim without its requests that name any other class."""
        wanted = self.spec.devices
        pairs = zip(wanted.requests or (), self.requests, strict=True)
        kept = (r for r, choices in pairs if all(c.device_class_name in classes for c in choices))
        return replace(self, spec=_Spec(replace(wanted, requests=tuple(kept))))

    @property
    def results(self) -> tuple[Result, ...]:
        return self.status.allocation.devices.results if self.status.allocation else ()

    @property
    def ref(self) -> Ref:
        return Ref(self.metadata.namespace, self.metadata.name, self.metadata.uid)

    @property
    def pods(self) -> tuple[Ref, ...]:
        return tuple(
            Ref(self.metadata.namespace, consumer.name, consumer.uid)
            for consumer in self.status.reserved_for
            if consumer.resource == "pods"
        )

    def allocated_devices(self, driver: str) -> tuple[AllocatedDevice, ...]:
        if not (allocated := self.status.allocation):
            return ()
        return (*_current(allocated.devices, driver), *_of_1_30(allocated.resource_handles, driver))


def _choices(request: Json) -> Iterator[Request]:
    name, listed = request.get("name", ""), request.get("firstAvailable")
    for choice in convert(listed or [exactly_of(request)], list[Request], strict=False):
        own_name = f"{name}/{choice.name}" if listed else name
        yield replace(choice, name=own_name, count=choice.count or 1)


def _current(devices: _Devices, driver: str) -> Iterator[AllocatedDevice]:
    ours = [config for config in devices.config if config.opaque.driver == driver]
    ours.sort(key=lambda config: config.source != "FromClass")
    for result in devices.results:
        if result.driver != driver:
            continue
        parent = result.request.partition("/")[0]
        yield AllocatedDevice(
            request=parent,
            driver=driver,
            tolerations=result.tolerations,
            pool=result.pool,
            device=result.device,
            admin=bool(result.admin_access),
            share_id=result.share_id or "",
            consumed={
                name.removeprefix(f"{driver}/"): units(amount)
                for name, amount in result.consumed_capacity.items()
            },
            configs=tuple(
                Config(
                    parameters=config.opaque.parameters,
                    origin="class" if config.source == "FromClass" else "claim",
                    targeted=bool(config.requests),
                )
                for config in ours
                if not config.requests or {parent, result.request} & set(config.requests)
            ),
        )


def _of_1_30(handles: tuple[ResourceHandle, ...], driver: str) -> Iterator[AllocatedDevice]:
    for data in (handle.structured_data for handle in handles if handle.driver_name == driver):
        for result in data.results:
            configs = (
                Config(parameters=data.vendor_class_parameters, origin="class", targeted=False),
                Config(parameters=data.vendor_claim_parameters, origin="claim", targeted=False),
                Config(parameters=result.vendor_request_parameters, origin="claim", targeted=True),
            )
            yield AllocatedDevice(
                request="",
                consumed={},
                pool=data.node_name,
                device=result.named_resources.get("name", ""),
                configs=tuple(config for config in configs if config.parameters is not None),
            )
