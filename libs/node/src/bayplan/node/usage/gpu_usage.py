"""Records what a door's holders use of their GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from bayplan.common.aio.latest import Latest
from bayplan.node.containers.live import NodeContainers
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import PodIndex
from bayplan.node.usage.gpus import CardUse, GpuHolding, GpuMeters
from bayplan.node.usage.recorder import recording
from bayplan.node.usage.records import SAMPLE_SECONDS, HolderUsage


async def record_gpu_usage(
    holdings: Latest[Sequence[GpuHolding]],
    containers: NodeContainers,
    pods: PodIndex,
    sysroot: Path,
    file: Path,
) -> None:
    """Samples at each change of holders and every few seconds, and sleeps while there are none."""
    with recording(file) as recorder, closing(GpuMeters(containers, pods, sysroot)) as meters:
        while True:
            seen, held = holdings.version, holdings.value
            if held:
                containers.refresh()
            cards = await meters.measure(held, busy=True, within=SAMPLE_SECONDS)
            by_pod: dict[tuple[DeviceKey, str], list[GpuHolding]] = defaultdict(list)
            for holding in held:
                by_pod[holding.key, holding.pod_uid].append(holding)
            recorder.record(
                usage
                for (key, _), of_pod in by_pod.items()
                for usage in pod_usage(of_pod, cards[key], pods)
            )
            await holdings.changed(seen, within=None if meters.at_rest else SAMPLE_SECONDS)


def pod_usage(of_pod: Sequence[GpuHolding], card: CardUse, pods: PodIndex) -> Iterator[HolderUsage]:
    """One pod's use of one card: a row for each container that was given it or uses it."""
    uid = of_pod[0].pod_uid
    if not (pod := pods.get(uid)) or pod.finished:
        return
    measured = [each for each in card.containers if each.container.pod_uid == uid]
    ended = {each.name for each in pod.all_containers if pod.ends_early(each)}
    given = {name for holding in of_pod for name in holding.containers} - ended
    active = {each.name for each in measured if each.memory_bytes or each.busy}
    total = of_pod[0].device.attributes.get("memoryBytes")
    card_bytes = total if isinstance(total, int) else of_pod[0].divided_bytes or None
    for name in sorted(given | active) or [""]:
        own = [each for each in of_pod if name in each.containers or not given]
        shares = {each.share for each in own if each.share}
        share_bytes = sum(share.bytes for share in shares)
        uses = [each for each in measured if each.name == name or not (given | active)]
        yield HolderUsage(
            namespace=pod.metadata.namespace,
            pod=pod.metadata.name,
            uid=uid,
            container=name,
            resource=",".join(sorted({h.resource or h.key.resource for h in own or of_pod})),
            id=of_pod[0].key.id,
            amount=share_bytes / card_bytes if shares and card_bytes else float(bool(own)),
            memory_bytes=(share_bytes or card_bytes) if own else None,
            shares=dict(shares),
            memory_used_bytes=sum(use.memory_bytes for use in uses) if card.has_memory else None,
            busy=min(sum(use.busy for use in uses), 1.0) if card.has_busy else None,
            unmeasured=card.error,
        )
