"""The cluster's DeviceClasses and published devices, as far as the user may read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import AnyObject
from bayplan.common.quantity import parse_quantity
from bayplan.dra.api import ResourceApi, minor_version

_SELECTED_RESOURCE = re.compile(r'\.resource == "([^"]+)"')


@dataclass(frozen=True, kw_only=True)
class DeviceClass:
    name: str
    selectors: Sequence[str] = ()
    """CEL expressions, all of which a device must meet."""
    extended_resource: str = ""

    @property
    def resource(self) -> str:
        """The inventory's resource, if the class is one of bayplan's."""
        found = _SELECTED_RESOURCE.search(" ".join(self.selectors))
        return found[1] if found else ""


@dataclass(frozen=True, kw_only=True)
class PublishedDevice:
    """One entry of a ResourceSlice. Attributes and capacities are by domain, then by name."""

    driver: str
    pool: str
    name: str
    node: str
    shareable: bool = False
    attributes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    capacity: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DraObjects:
    """None stands for a kind that could not be read."""

    classes: Mapping[str, DeviceClass] | None = None
    devices: Sequence[PublishedDevice] | None = None
    minor: int = 0
    """The API server's: 36 for Kubernetes 1.36."""


async def read_dra_objects(
    kube: KubeClient, api: ResourceApi | None, *, slices: bool = True
) -> DraObjects:
    if api is None:
        return DraObjects(classes={}, devices=())
    classes, devices, minor = None, None, 0
    with suppress(ApiError):
        minor = await minor_version(kube)
        listed = (await kube.list_all(api.classes, AnyObject)).items
        classes = {each.metadata.name: _device_class(each) for each in listed}
        if slices:
            devices = list(_published((await kube.list_all(api.slices, AnyObject)).items))
    return DraObjects(classes=classes, devices=devices, minor=minor)


def expressions(holder: Json) -> tuple[str, ...]:
    """Of a class's or a request's `selectors`."""
    return tuple(s["cel"]["expression"] for s in holder.get("selectors") or () if "cel" in s)


def _device_class(found: AnyObject) -> DeviceClass:
    return DeviceClass(
        name=found.metadata.name,
        selectors=expressions(found.spec),
        extended_resource=found.spec.get("extendedResourceName", ""),
    )


def _published(slices: Sequence[AnyObject]) -> Iterator[PublishedDevice]:
    """Only a pool's newest generation counts."""
    newest: dict[tuple[str, str], int] = {}
    for spec in (each.spec for each in slices):
        pool = spec["driver"], spec["pool"]["name"]
        newest[pool] = max(newest.get(pool, 0), spec["pool"]["generation"])
    for spec in (each.spec for each in slices):
        driver, pool_name = spec["driver"], spec["pool"]["name"]
        if spec["pool"]["generation"] < newest[driver, pool_name]:
            continue
        for entry in spec.get("devices") or ():
            fields = entry.get("basic", entry)  # v1beta1 nests them.
            typed = fields.get("attributes", {})
            amounts = fields.get("capacity", {})
            yield PublishedDevice(
                driver=driver,
                pool=pool_name,
                name=entry["name"],
                node=fields.get("nodeName") or spec.get("nodeName", ""),
                shareable=bool(fields.get("allowMultipleAllocations")),
                attributes=_by_domain(
                    driver, {n: next(iter(v.values())) for n, v in typed.items()}
                ),
                capacity=_by_domain(driver, {n: _amount(v) for n, v in amounts.items()}),
            )


def _amount(capacity: Json | str) -> float:
    """Kubernetes 1.31 writes the bare quantity."""
    return float(parse_quantity(capacity if isinstance(capacity, str) else capacity["value"]))


def _by_domain(driver: str, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for qualified, value in values.items():
        domain, _, name = qualified.rpartition("/")
        grouped.setdefault(domain or driver, {})[name] = value
    return grouped
