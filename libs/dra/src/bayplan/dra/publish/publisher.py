"""Keeps the node's ResourceSlices equal to the driver's devices."""

import asyncio
import time
from dataclasses import replace

import msgspec
import structlog
from prometheus_client import Counter, Gauge

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Fields, KubeObject, Node
from bayplan.common.kube.resources import NODES
from bayplan.dra.api import ResourceApi, server_version
from bayplan.dra.driver import Capacity, CounterUse, Driver, Features, SliceDevice
from bayplan.dra.problems import Problems
from bayplan.dra.publish.slices import device_entry, fingerprint, lower_of, names_in, slice_contents
from bayplan.dra.versions import fields_of

log = structlog.get_logger()
PAUSE_SECONDS = 0.05
"""Between rounds: gathers a burst of changes, and bounds a quarrel with another writer."""
BURST = 20
"""After so many rounds that wrote in quick succession, there is one such round a second."""
RECHECK_FEATURES_SECONDS = 600.0
FIRST_GENERATION = 1 << 42
"""Above any time in milliseconds, which is what the generations of bayplan 0.1 began at."""
SHAREABLE_FROM = (35, 0)
"""1.34's scheduler crashes on a count of one shareable device (kubernetes#133705)."""
COUNTERS_FROM = (36, 4)
"""Earlier schedulers crash on a request for all devices (kubernetes#138885), or mix up the counters
of two drivers whose pools are named after the node (kubernetes#140434)."""
FEATURES = Gauge("bayplan_dra_cluster_feature", "1 where the API server keeps it.", ["feature"])
SLICE_WRITES = Counter("bayplan_dra_slice_writes", "Writes of ResourceSlices.", ["verb"])


class _Pool(Fields, frozen=True):
    name: str
    resource_slice_count: int
    generation: int = 0


class _Spec(Fields, frozen=True):
    pool: _Pool
    devices: msgspec.Raw = msgspec.Raw(b"[]")
    shared_counters: msgspec.Raw = msgspec.Raw(b"[]")


class _Slice(KubeObject, frozen=True, kw_only=True):
    spec: _Spec

    @property
    def content(self) -> Json:
        parts = {"devices": self.spec.devices, "sharedCounters": self.spec.shared_counters}
        return {name: part for name, raw in parts.items() if (part := msgspec.json.decode(raw))}


class SlicePublisher:
    """Writes one node's slices.

    Each round compares with a fresh list, since a watch may not show the last round's writes yet.
    """

    def __init__(
        self, kube: KubeClient, api: ResourceApi, problems: Problems, *, name: str, pool: str
    ) -> None:
        self._kube = kube
        self._api = api
        self._problems = problems
        self._driver = name
        self._node_name = pool
        self._selector = (
            f"driverName={name},nodeName={pool}"
            if api.kubelet_publishes
            else f"spec.driver={name},spec.nodeName={pool}"
        )
        self._features: Features | None = None
        self._generation = 0
        self._rested_at = 0.0
        """When the recent writes will be paid off, at one round a second."""
        # What the server made of content that it did not store as sent, both as fingerprints.
        self._stored_as: dict[int, int] = {}

    async def run(self, driver: Driver, features: Latest[Features | None]) -> None:
        """`features` is set to what the cluster turns out to have."""
        watch = ListWatch(self._kube, self._api.slices, KubeObject, fields=self._selector)
        async with Supervisor() as tasks:
            tasks.start("slice-watch", watch.run)
            while True:
                seen = versions_of(driver.changed, watch.objects)
                await retrying("publish slices", when=lambda e: isinstance(e, ApiError))(
                    self._try, driver, features
                )
                await asyncio.sleep(max(PAUSE_SECONDS, self._rested_at - time.monotonic() - BURST))
                if not await any_changed(seen, within=RECHECK_FEATURES_SECONDS):
                    self._features = None

    async def withdraw(self) -> int:
        """Delete every slice, and say how many there were."""
        listing = await self._kube.list_all(self._api.slices, KubeObject, fields=self._selector)
        for each in listing.items:
            await self._kube.delete(self._api.slices, each.metadata.name)
        return len(listing.items)

    async def _try(self, driver: Driver, features: Latest[Features | None]) -> None:
        try:
            if self._features is None and driver.classes():
                self._features = await self._probe()
                features.set(self._features)
            await self._publish(driver, self._features or Features())
        except ApiError as error:
            if error.status != 409:
                self._problems.set("slices", f"the ResourceSlices are out of date: {error}")
            self._features = None
            raise
        self._problems.set("slices")

    async def _publish(self, driver: Driver, features: Features) -> None:
        wanted = slice_contents(
            driver.devices(features),
            driver=self._driver,
            version=self._api.version,
            features=features,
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
        # A new generation hides the pool until every slice has it. Changes to devices that stay
        # in their slices need none.
        in_place = all(
            (old := kept[index])
            and old.spec.pool == pool
            and (len(stale) == 1 or names_in(old.content) == names_in(wanted[index]))
            for index in stale
        )
        if not in_place:
            # Kubernetes' taint controller remembers a slice whose deletion it missed, and ignores
            # the taints of any lower generation. Unlike the node's clock and memory, the cluster's
            # resource version rises through a reboot, and by at least one for each write.
            fresh = FIRST_GENERATION + int(listing.resource_version)
            self._generation = (
                fresh if self._generation < FIRST_GENERATION else self._generation + 1
            )
            pool = msgspec.structs.replace(pool, generation=self._generation)
            stale = list(range(len(wanted)))
        self._rested_at = max(self._rested_at, time.monotonic()) + 1
        node = await self._kube.get(NODES, self._node_name, Node)
        # Counters shrink first and grow last, so that no moment offers more than either end.
        for index in stale if in_place and len(stale) > 1 else ():
            if (old := kept[index]) and "sharedCounters" in wanted[index]:
                kept[index] = await self._write(
                    old, index, lower_of(old.content, wanted[index]), pool, node
                )
        for index in stale:
            await self._write(kept[index], index, wanted[index], pool, node)
        log.info("published slices", slices=len(wanted), generation=self._generation)

    def _holds(self, stored: _Slice, content: Json) -> bool:
        wanted = fingerprint(content)
        return fingerprint(stored.content) in (wanted, self._stored_as.get(wanted))

    async def _delete(self, old: _Slice) -> None:
        expected = {"uid": old.metadata.uid, "resourceVersion": old.metadata.resource_version}
        await self._kube.delete(self._api.slices, old.metadata.name, preconditions=expected)
        SLICE_WRITES.labels("delete").inc()

    async def _write(
        self, old: _Slice | None, index: int, content: Json, pool: _Pool, node: Node
    ) -> _Slice:
        if old and old.spec.pool == pool and self._holds(old, content):
            return old
        body = self._body(index, content, pool)
        body["metadata"]["ownerReferences"] = [node.owner_reference]
        if old:
            body["metadata"] |= {
                "name": old.metadata.name,
                "resourceVersion": old.metadata.resource_version,
                "labels": old.metadata.labels,
                "annotations": old.metadata.annotations,
            }
        stored = await (self._kube.replace if old else self._kube.create)(self._api.slices, body)
        SLICE_WRITES.labels("update" if old else "create").inc()
        sent = fingerprint(content)
        kept = fingerprint({name: stored["spec"][name] for name in content & stored["spec"].keys()})
        if sent != kept:
            log.warning("the API server changed a slice", slice=stored["metadata"]["name"])
            if len(self._stored_as) > 4 * pool.resource_slice_count:
                del self._stored_as[next(iter(self._stored_as))]
            self._stored_as[sent] = kept
            self._features = None
        return msgspec.json.decode(msgspec.json.encode(stored), type=_Slice)

    async def _probe(self) -> Features:
        """Finds the cluster's features by which fields a dry run keeps. No API lists them."""
        version = await server_version(self._kube)
        probe = SliceDevice(
            name="probe", capacity={"a": Capacity(2)}, shareable=True, taints=("probe",)
        )
        if version >= COUNTERS_FROM:
            probe = replace(probe, consumes=(CounterUse("a", 2, 2),))
        kept = await self._dry_run(probe)
        shareable = "allowMultipleAllocations" in kept and version >= SHAREABLE_FROM
        features = Features(
            taints="taints" in kept,
            consumable_capacity=shareable,
            shared_counters="consumesCounters" in kept,
        )
        for name in ("taints", "consumable_capacity", "shared_counters"):
            FEATURES.labels(name).set(getattr(features, name))
        return features

    async def _dry_run(self, device: SliceDevice) -> Json:
        """The fields that the server would store."""
        content = {"devices": [device_entry(device, self._driver, self._api.version, {"a": "a"})]}
        body = self._body(0, content, _Pool(name=self._node_name, resource_slice_count=1))
        query = {"dryRun": "All", "fieldValidation": "Ignore"}
        reply = await self._kube.request("POST", self._api.slices.path(), query=query, body=body)
        return fields_of(msgspec.json.decode(reply)["spec"]["devices"][0])

    def _body(self, index: int, content: Json, pool: _Pool) -> Json:
        prefix = f"{index:05x}-{self._driver}-{self._node_name}"[:200].rstrip(".-")
        return {
            "apiVersion": self._api.slices.api_version,
            "kind": "ResourceSlice",
            "metadata": {"generateName": f"{prefix}-"},
            "spec": {"driver": self._driver, "nodeName": self._node_name, "pool": pool, **content},
        }
