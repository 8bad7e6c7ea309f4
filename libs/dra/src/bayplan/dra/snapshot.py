"""Reads all that the scheduler knows of DRA, as far as the caller's rights allow."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import Resource
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.classes import DeviceClass
from bayplan.dra.slices import Device, Pool, pools_of

if TYPE_CHECKING:  # A plan for one machine has a Snapshot too, and should not wait for the client.
    from bayplan.common.kube.client import KubeClient
    from bayplan.dra.api import ResourceApi

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A cluster's pools, classes and claims at one moment. It is empty where DRA is off."""

    pools: Sequence[Pool] = ()
    classes: Mapping[str, DeviceClass] = field(default_factory=dict)
    """Newest first, since the newest class with an extended resource's name serves it."""
    claims: Sequence[ResourceClaim] = ()
    api: "ResourceApi | None" = None
    minor: int = 0
    """The API server's: 36 for Kubernetes 1.36."""
    unreadable: Collection[str] = ()
    """The kinds that could not be listed, such as "resourceslices"."""

    @property
    def devices(self) -> list[Device]:
        return [device for pool in self.pools for device in pool.devices]

    def emptied(self) -> "Snapshot":
        """As it would be with nothing held."""
        return replace(self, pools=[pool.emptied for pool in self.pools], claims=())


async def read_snapshot(kube: "KubeClient") -> Snapshot:
    """Raises ApiError only if the API server does not say which versions it serves."""
    from bayplan.common.kube.client import ApiError
    from bayplan.dra.api import GROUP, best_of, minor_version

    served, minor = await asyncio.gather(kube.served_versions(GROUP), minor_version(kube))
    if not (api := best_of(served)):
        return Snapshot(minor=minor)
    unreadable = set()

    async def listed(kind: type[T], plural: str, versions: Sequence[str]) -> Sequence[T]:
        for version in versions:
            try:
                return (await kube.list_all(Resource(GROUP, version, plural), kind)).items
            except ApiError as error:
                if error.status != 404:
                    unreadable.add(plural)
        return ()

    slices, classes, claims, rules = await asyncio.gather(
        listed(AnyObject, "resourceslices", [api.version]),
        listed(AnyObject, "deviceclasses", [api.version]),
        listed(ResourceClaim, "resourceclaims", [api.version]),
        # Rules became stable later than the rest, so they may be in any version.
        listed(AnyObject, "devicetaintrules", served if minor >= 33 else ()),
    )
    newest = sorted(classes, key=lambda each: each.metadata.creation_timestamp or "", reverse=True)
    return Snapshot(
        pools=pools_of(slices, rules),
        classes={each.metadata.name: DeviceClass.of(each) for each in newest},
        claims=claims,
        api=api,
        minor=minor,
        unreadable=sorted(unreadable),
    )
