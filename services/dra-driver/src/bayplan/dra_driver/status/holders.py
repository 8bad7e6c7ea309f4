"""Tells the node's `HolderWatch` which pods hold which devices."""

import asyncio
from collections.abc import Iterator

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.status.events import ClaimEvents, subject
from bayplan.hardware.catalog import Catalog
from bayplan.node.claims import containers_given
from bayplan.node.holder_containers import Holder
from bayplan.node.holder_watch import HolderWatch

PAUSE_SECONDS = 0.1
"""Gathers a burst of changes, since each round looks at every claim."""


async def follow_holders(
    watch: HolderWatch,
    prepared: PreparedClaims,
    catalog: Latest[Catalog],
    pods: PodSources,
    events: ClaimEvents,
) -> None:
    def holders() -> Iterator[Holder]:
        users = pods.by_claim()
        for record in prepared.records.values():
            claim, live = events.subject_of(record.claim), users.get(record.claim.key, [])
            for grant in record.grants if not record.cleanup_error else ():
                if not grant.resource:
                    continue
                for pod in live:
                    containers = containers_given(pod, record.claim.name, grant.request)
                    uid = pod.node_uid
                    yield Holder(key=grant.key, pod_uid=uid, containers=containers, claim=claim)
                if not live:
                    last = next((subject(pod) for pod in record.pods), None)
                    yield Holder(
                        key=grant.key, pod_uid=last.uid if last else "", pod=last, claim=claim
                    )

    watched = pods.watched
    inputs = prepared.changed, catalog, watched.changes, watched.connected, events.api
    async for _ in changes_of(*inputs):
        watch.update(holders(), catalog.value.entries)
        await asyncio.sleep(PAUSE_SECONDS)
