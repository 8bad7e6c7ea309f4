"""Reads claims from the API server.

A claim that pods name is read afresh, since it may have been allocated anew for another pod. One
that was made for a pod keeps its allocation from the pod's binding to its end, so it is read ahead.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.objects import Key, Pod
from bayplan.dra.api import ResourceApi
from bayplan.dra.claims import UID, Ref, RefusedError, ResourceClaim
from bayplan.dra.discovery import Discovery, UnsupportedClusterError

GETS_AT_ONCE = 4

Found = ResourceClaim | ApiError | UnsupportedClusterError | None
"""None means that the server says that there is no such claim."""


class ClaimLookup:
    """Reads the claims that kubelet names, checks that they are this node's, and sets status."""

    def __init__(self, kube: KubeClient, discovery: Discovery, *, driver: str, pool: str) -> None:
        self._driver = driver
        self._pool = pool
        self._kube = kube
        self._discovery = discovery
        self._turns = asyncio.Semaphore(GETS_AT_ONCE)
        self._ahead: dict[Key, asyncio.Task[ResourceClaim | None]] = {}

    async def read_ahead(self, pods: Iterable[Pod], changes: Latest[Any]) -> None:
        """Reads the claims that were made for each pod while kubelet admits it. Runs for ever.

        `pods` are the node's. They are gone through again after each of the `changes`.
        """
        begun: set[tuple[Key, str]] = set()
        try:
            async for _ in changes.watch():
                wanted = {(key, pod.metadata.uid) for pod in pods for key in _awaited_by(pod)}
                for key, _ in begun - wanted:
                    if reading := self._ahead.pop(key, None):
                        reading.cancel()
                for key, pod_uid in wanted - begun:
                    self._ahead[key] = asyncio.create_task(self._own_claim(key, pod_uid))
                begun = wanted
        finally:
            unused, self._ahead = self._ahead, {}
            await cancel_all(unused.values())

    async def allocated(self, claims: Sequence[Ref]) -> dict[str, ResourceClaim | RefusedError]:
        """By UID: each claim that kubelet named, if it exists and is allocated on this node."""
        found: dict[Key, Found] = {}
        for claim in claims:
            # Each reading is used once, so kubelet's next try goes to the API server.
            if (reading := self._ahead.pop(claim.key, None)) and (early := await reading):
                found |= {claim.key: early} if early.ref == claim else {}
        if rest := [claim.key for claim in claims if claim.key not in found]:
            found |= await self.find(rest)
        return {claim.uid: self._checked(claim, found[claim.key]) for claim in claims}

    async def find(self, keys: Sequence[Key]) -> dict[Key, Found]:
        try:
            api = await self._discovery.current()
        except (ApiError, UnsupportedClusterError) as error:
            return dict.fromkeys(keys, error)
        if len(keys) == 1:  # The usual call, which needs no task.
            return {keys[0]: await self._get(api, keys[0])}
        answers = await asyncio.gather(*(self._get(api, key) for key in keys))
        return dict(zip(keys, answers, strict=True))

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

    async def _own_claim(self, key: Key, pod_uid: str) -> ResourceClaim | None:
        """The claim, if it belongs to the pod and is reserved for it alone."""
        claim = (await self.find([key]))[key]
        if not isinstance(claim, ResourceClaim):
            return None
        owners = [each.uid for each in claim.metadata.owner_references if each.controller]
        return claim if owners == [pod.uid for pod in claim.pods] == [pod_uid] else None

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


def _awaited_by(pod: Pod) -> Iterator[Key]:
    """The claims that were made for a pod which has yet to start."""
    status = pod.status
    made = filter(None, [*status.resource_claim_statuses, status.extended_resource_claim_status])
    for name in filter(None, (each.resource_claim_name for each in made)):
        if not (pod.started or pod.finished or pod.metadata.deletion_timestamp):
            yield Key(pod.metadata.namespace, name)
