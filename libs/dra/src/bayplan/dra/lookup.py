"""Reads claims from the API server. Always afresh: a cached allocation may have been undone."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import Key, KubeObject
from bayplan.dra.api import ResourceApi
from bayplan.dra.claims import UID, Ref, RefusedError, ResourceClaim
from bayplan.dra.discovery import Discovery, UnsupportedClusterError

LIST_FROM = 4
"""So many claims of one namespace are cheaper to list than to get."""
LISTED_PER_CLAIM = 4
"""Bounds that list, so that in a crowded namespace it costs less than the gets that follow."""
GETS_AT_ONCE = 4

Found = ResourceClaim | ApiError | UnsupportedClusterError | None
"""None means that the server says that there is no such claim."""


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class ClaimLookup:
    """Reads the claims that kubelet names, checks that they are this node's, and sets status."""

    def __init__(self, kube: KubeClient, discovery: Discovery, *, driver: str, pool: str) -> None:
        self._driver = driver
        self._pool = pool
        self._kube = kube
        self._discovery = discovery
        self._turns = asyncio.Semaphore(GETS_AT_ONCE)

    async def allocated(self, claims: Sequence[Ref]) -> dict[str, ResourceClaim | RefusedError]:
        """By UID: each claim that kubelet named, if it exists and is allocated on this node."""
        found = await self.find([claim.key for claim in claims])
        return {claim.uid: self._checked(claim, found[claim.key]) for claim in claims}

    async def find(self, keys: Sequence[Key]) -> dict[Key, Found]:
        try:
            api = await self._discovery.current()
        except (ApiError, UnsupportedClusterError) as error:
            return dict.fromkeys(keys, error)
        found: dict[Key, Found] = {}
        for namespace, count in Counter(key.namespace for key in keys).items():
            if count >= LIST_FROM and not self._kube.credentials.node:  # A node may not list them.
                with suppress(ApiError, ValueError):
                    found |= await self._list(api, namespace, count * LISTED_PER_CLAIM, set(keys))
        rest = [key for key in keys if key not in found]
        if len(rest) == 1:  # The usual call, which needs no task.
            return found | {rest[0]: await self._get(api, rest[0])}
        answers = await asyncio.gather(*(self._get(api, key) for key in rest))
        return found | dict(zip(rest, answers, strict=True))

    async def set_status(self, claim: Ref, devices: Sequence[Json]) -> None:
        """Replaces this driver's entries in `status.devices`, unless the claim has left the node.

        Raises ApiError.
        """
        if not (api := self._discovery.api.value):
            raise ApiError(0, "the cluster's DRA API is not known yet")
        ours = {"driver": self._driver, "pool": self._pool}
        body = {
            "apiVersion": api.claims.api_version,
            "kind": "ResourceClaim",
            "metadata": {"name": claim.name, "uid": claim.uid},
            "status": {"devices": [ours | each for each in devices]},
        }
        where = {"namespace": claim.namespace, "subresource": "status"}
        try:
            await self._kube.patch(api.claims, claim.name, body, kind="apply", **where)
        except ApiError:
            found = await self._get(api, claim.key)
            if not isinstance(self._checked(claim, found), RefusedError) or isinstance(
                found, Exception
            ):
                raise

    def _checked(self, wanted: Ref, claim: Found) -> ResourceClaim | RefusedError:
        if isinstance(claim, Exception):
            return RefusedError(f"cannot read claim {wanted}: {claim}")
        if not claim:
            return RefusedError(f"claim {wanted} does not exist")
        if claim.ref.uid != wanted.uid or not re.fullmatch(UID, wanted.uid):
            return RefusedError(
                f"claim {wanted} was replaced: its UID is {claim.ref.uid}, not {wanted.uid[:64]}"
            )
        if not claim.status.allocation:
            return RefusedError(f"claim {wanted} is not allocated")
        for each in claim.allocated_devices(self._driver):
            if each.pool != self._pool:
                return RefusedError(f"device {each.device} is on {each.pool}, not on {self._pool}")
        return claim

    async def _list(
        self, api: ResourceApi, namespace: str, limit: int, wanted: set[Key]
    ) -> dict[Key, Found]:
        path = api.claims.path(namespace=namespace)
        content = await self._kube.request("GET", path, query={"limit": str(limit)})
        return {
            key: msgspec.json.decode(item, type=ResourceClaim)
            for item in msgspec.json.decode(content, type=_Page).items or ()
            if (key := msgspec.json.decode(item, type=KubeObject).key) in wanted
        }

    async def _get(self, api: ResourceApi, key: Key) -> Found:
        if not (key.namespace and key.name):
            return None
        try:
            async with self._turns:
                return await self._kube.find(
                    api.claims, key.name, ResourceClaim, namespace=key.namespace
                )
        except ApiError as error:
            return error
        except (ValueError, RecursionError) as error:
            return ApiError(0, f"claim {key.namespace}/{key.name} cannot be read: {error}")
