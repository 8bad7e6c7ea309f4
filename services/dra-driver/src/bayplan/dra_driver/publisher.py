"""Keeps the node's ResourceSlices equal to the offer."""

import asyncio

import msgspec
import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import Supervisor, first_of
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Fields, KubeObject, Node
from bayplan.common.kube.resources import NODES
from bayplan.dra import metrics
from bayplan.dra_driver.offer import Offer
from bayplan.dra_driver.problems import Problems
from bayplan.dra_driver.resource_api import ResourceApi
from bayplan.dra_driver.slices import (
    Features,
    capacity_fields,
    device_entry,
    fields_of,
    fingerprint,
    keeping_taint_times,
    slice_contents,
    taint_fields,
)

log = structlog.get_logger()
PAUSE_SECONDS = 0.05
"""Between rounds: gathers a burst of changes, and bounds a quarrel with another writer."""
RECHECK_FEATURES_SECONDS = 600.0


class _Pool(Fields, frozen=True):
    name: str
    resource_slice_count: int
    generation: int = 0


class _Spec(Fields, frozen=True):
    pool: _Pool
    devices: msgspec.Raw = msgspec.Raw(b"[]")


class _Slice(KubeObject, frozen=True, kw_only=True):
    spec: _Spec

    @property
    def devices(self) -> list[Json]:
        return msgspec.json.decode(self.spec.devices, type=list[Json] | None) or []


class SlicePublisher:
    """The watch only wakes it. It decides on a fresh list, so it never trips on its own writes."""

    def __init__(
        self, kube: KubeClient, api: ResourceApi, problems: Problems, *, driver: str, node_name: str
    ) -> None:
        self._kube = kube
        self._api = api
        self._problems = problems
        self._driver = driver
        self._node_name = node_name
        self._selector = (
            f"driverName={driver},nodeName={node_name}"
            if api.kubelet_publishes
            else f"spec.driver={driver},spec.nodeName={node_name}"
        )
        self._features: Features | None = None
        self._generation = 0
        # What the server made of content that it did not store as sent, both as fingerprints.
        self._stored_as: dict[int, int] = {}

    async def run(self, offer: Latest[Offer]) -> None:
        watch = ListWatch(self._kube, self._api.slices, KubeObject, fields=self._selector)
        async with Supervisor() as tasks:
            tasks.start("slice-watch", watch.run)
            while True:
                offered, seen = offer.version, watch.objects.version
                await retrying("publish slices", when=lambda e: isinstance(e, ApiError))(
                    self._try, offer
                )
                await asyncio.sleep(PAUSE_SECONDS)
                if not await first_of(
                    offer.changed(offered, within=RECHECK_FEATURES_SECONDS),
                    watch.objects.changed(seen),
                ):
                    self._features = None

    async def withdraw(self) -> int:
        """Delete every slice, and say how many there were."""
        listing = await self._kube.list_all(self._api.slices, KubeObject, fields=self._selector)
        for each in listing.items:
            await self._kube.delete(self._api.slices, each.metadata.name)
        return len(listing.items)

    async def _try(self, offer: Latest[Offer]) -> None:
        try:
            await self._publish(offer.value)
        except ApiError as error:
            if error.status != 409:
                self._problems.set("slices", f"the ResourceSlices are out of date: {error}")
            self._features = None
            raise
        self._problems.set("slices")

    async def _publish(self, offer: Offer) -> None:
        if offer.devices and self._features is None:
            self._features = await self._probe()
        wanted = slice_contents(
            offer.devices.values(),
            driver=self._driver,
            version=self._api.version,
            features=self._features or Features(),
        )
        listing = await self._kube.list_all(self._api.slices, _Slice, fields=self._selector)
        self._generation = max([self._generation, *(s.spec.pool.generation for s in listing.items)])
        # The scheduler prefers slices in the order of their names, which begin with the index.
        by_index = {s.metadata.name[:5]: s for s in listing.items}
        kept = [by_index.get(f"{index:05x}") for index in range(len(wanted))]
        kept = [s if s and s.spec.pool.name == self._node_name else None for s in kept]
        obsolete = [s for s in listing.items if not any(s is each for each in kept)]
        pool = _Pool(
            name=self._node_name, generation=self._generation, resource_slice_count=len(wanted)
        )
        stale = [
            index
            for index, old in enumerate(kept)
            if not (old and old.spec.pool == pool and self._holds(old, wanted[index]))
        ]
        for each in obsolete:
            await self._delete(each)
        if not stale:
            return
        # One update is atomic by itself; anything more needs a generation of its own.
        if len(stale) > 1 or not (only := kept[stale[0]]) or only.spec.pool != pool:
            self._generation += 1
            pool = msgspec.structs.replace(pool, generation=self._generation)
            stale = list(range(len(wanted)))
        node = await self._kube.get(NODES, self._node_name, Node)
        for index in stale:
            await self._write(kept[index], index, wanted[index], pool, node)
        log.info("published slices", slices=len(wanted), generation=self._generation)

    def _holds(self, stored: _Slice, devices: list[Json]) -> bool:
        wanted = fingerprint(devices)
        return fingerprint(stored.devices) in (wanted, self._stored_as.get(wanted))

    async def _delete(self, old: _Slice) -> None:
        expected = {"uid": old.metadata.uid, "resourceVersion": old.metadata.resource_version}
        await self._kube.delete(self._api.slices, old.metadata.name, preconditions=expected)
        metrics.SLICE_WRITES.labels("delete").inc()

    async def _write(
        self, old: _Slice | None, index: int, devices: list[Json], pool: _Pool, node: Node
    ) -> None:
        body = self._body(index, keeping_taint_times(devices, old.devices if old else []), pool)
        body["metadata"]["ownerReferences"] = [node.owner_reference]
        if old:
            body["metadata"] |= {
                "name": old.metadata.name,
                "resourceVersion": old.metadata.resource_version,
                "labels": old.metadata.labels,
                "annotations": old.metadata.annotations,
            }
        stored = await (self._kube.replace if old else self._kube.create)(self._api.slices, body)
        metrics.SLICE_WRITES.labels("update" if old else "create").inc()
        sent, kept = fingerprint(devices), fingerprint(stored["spec"].get("devices") or [])
        if sent != kept:
            log.warning("the API server changed a slice", slice=stored["metadata"]["name"])
            if len(self._stored_as) > 4 * pool.resource_slice_count:
                del self._stored_as[next(iter(self._stored_as))]
            self._stored_as[sent] = kept
            self._features = None

    async def _probe(self) -> Features:
        """A dry run shows which optional fields the server keeps; no API lists its gates."""
        fields = taint_fields(self._driver) | capacity_fields(2)
        entry = device_entry("probe", fields, self._api.version)
        body = self._body(0, [entry], _Pool(name=self._node_name, resource_slice_count=1))
        query = {"dryRun": "All", "fieldValidation": "Ignore"}
        reply = await self._kube.request("POST", self._api.slices.path(), query=query, body=body)
        kept = fields_of(msgspec.json.decode(reply)["spec"]["devices"][0])
        features = Features(
            taints="taints" in kept, consumable_capacity="allowMultipleAllocations" in kept
        )
        metrics.FEATURES.labels("taints").set(features.taints)
        metrics.FEATURES.labels("consumable_capacity").set(features.consumable_capacity)
        return features

    def _body(self, index: int, devices: list[Json], pool: _Pool) -> Json:
        prefix = f"{index:05x}-{self._driver}-{self._node_name}"[:200].rstrip(".-")
        return {
            "apiVersion": self._api.slices.api_version,
            "kind": "ResourceSlice",
            "metadata": {"generateName": f"{prefix}-"},
            "spec": {
                "driver": self._driver,
                "nodeName": self._node_name,
                "pool": pool,
                "devices": devices,
            },
        }
