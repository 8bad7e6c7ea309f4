"""A ResourceClaim's allocation, as far as it concerns one driver. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from bayplan.common.kube.objects import Fields, Key, KubeObject, Quantity
from bayplan.common.quantity import units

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


class _Result(Fields, frozen=True):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None
    share_id: str | None = field(default=None, name="shareID")
    consumed_capacity: dict[str, Quantity] = field(default_factory=dict)


class _Opaque(Fields, frozen=True):
    driver: str = ""
    parameters: Any = None


class _Config(Fields, frozen=True):
    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: _Opaque = field(default_factory=_Opaque)


class _Devices(Fields, frozen=True):
    results: tuple[_Result, ...] = ()
    config: tuple[_Config, ...] = ()


class _NamedResult(Fields, frozen=True):
    named_resources: dict[str, str] = field(default_factory=dict)
    vendor_request_parameters: Any = None


class _StructuredData(Fields, frozen=True):
    node_name: str = ""
    vendor_class_parameters: Any = None
    vendor_claim_parameters: Any = None
    results: tuple[_NamedResult, ...] = ()


class _Handle(Fields, frozen=True):
    """Kubernetes 1.30's form of an allocation."""

    driver_name: str = ""
    structured_data: _StructuredData = field(default_factory=_StructuredData)


class _Allocated(Fields, frozen=True):
    devices: _Devices = field(default_factory=_Devices)
    resource_handles: tuple[_Handle, ...] = ()


class _Consumer(Fields, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(Fields, frozen=True):
    allocation: _Allocated | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class ResourceClaim(KubeObject, frozen=True):
    """Reads every version of the API."""

    status: _Status = field(default_factory=_Status)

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


def _current(devices: _Devices, driver: str) -> Iterator[AllocatedDevice]:
    ours = [config for config in devices.config if config.opaque.driver == driver]
    ours.sort(key=lambda config: config.source != "FromClass")
    for result in devices.results:
        if result.driver != driver:
            continue
        parent = result.request.partition("/")[0]
        yield AllocatedDevice(
            request=parent,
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


def _of_1_30(handles: tuple[_Handle, ...], driver: str) -> Iterator[AllocatedDevice]:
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
