"""Samples the node's usage while it has a NodeMetric, and writes that object's status."""

import asyncio
import random
import time
from contextlib import suppress

import structlog

from bayplan.common.kube.client import ApiError, has_status
from bayplan.common.kubelet.stub import KubeletError, KubeletStub
from bayplan.informer.cache import CacheError
from bayplan.informer.objects import NODE_METRICS, Policy
from bayplan.informer.plugin import PluginContext
from bayplan.informer.plugins.counters import POLLS, WRITES
from bayplan.informer.store import FencedError, load_history, save_history
from bayplan.informer.usage.history import History, decode_history, encode_history
from bayplan.informer.usage.status import CollectPolicy, metric_status, prod_pods
from bayplan.informer.usage.summary import SUMMARY_PATH, Summary, sample_of

SAVE_EVERY = 6
"""Samples. A node that moves to another replica loses fewer than this."""
log = structlog.get_logger()


async def node_metric_informer(context: PluginContext) -> None:
    config, state = context.cluster.config, context.state
    if not config.enable_node_metric_report:
        return
    # Every replica hears of every node's status, and only the next sample needs to know.
    metrics = context.cluster.watch(NODE_METRICS, Policy, gather=config.kubelet_stats_interval / 10)
    context.synced()
    await context.all_synced()
    await context.tenure.begun.until(bool)
    # When many nodes are taken over at once, their pods come first.
    await asyncio.sleep(config.kubelet_stats_interval * random.uniform(0.5, 1.5))
    collector: _Collector | None = None
    async for _ in context.changes(NODE_METRICS.plural, "kubelet"):
        while (metric := metrics.get(context.node_name)) and state.node and state.kubelet:
            if collector is None or collector.history.node_uid != state.node.metadata.uid:
                collector = _Collector(context, state.node.metadata.uid)
            await collector.step(metric, state.kubelet)
            await context.rest(config.kubelet_stats_interval)


class _Collector:
    def __init__(self, context: PluginContext, node_uid: str) -> None:
        self._context = context
        self.history = History(1, node_uid, since=time.time())
        self._restored = False
        self._unsaved = 0
        self._reported = ("", 0)
        self._report_due = 0.0
        self._complaint = ""

    async def step(self, metric: Policy, kubelet: KubeletStub) -> None:
        try:
            policy = CollectPolicy.from_spec(metric.spec)
        except ValueError as error:
            self._complain(f"its metricCollectPolicy cannot be used: {error}")
            return
        await self._restore()
        try:
            if await self._sample(policy, kubelet):
                await self._save()
                await self._report(policy, metric)
        except KubeletError as error:
            POLLS.labels("stats", "error").inc()
            self._complain(str(error))
        except ApiError as error:
            # After a conflict the next sample tries again, with the version that the watch brings.
            if not has_status(error, 404, 409):
                self._complain(str(error))

    async def _sample(self, policy: CollectPolicy, kubelet: KubeletStub) -> bool:
        summary = await kubelet.get(SUMMARY_PATH, Summary)
        POLLS.labels("stats", "ok").inc()
        pods = self._context.state.pods
        uids = [meta.uid for meta in pods]
        sample = sample_of(summary, time.time(), uids, with_page_cache=policy.with_page_cache)
        if sample:
            self.history.record(
                sample, prod_pods(pods), keep=policy.longest, keep_pods=policy.mean_over
            )
        return sample is not None

    async def _report(self, policy: CollectPolicy, metric: Policy) -> None:
        context, spec = self._context, (metric.metadata.uid, metric.metadata.generation)
        is_due = spec != self._reported or time.monotonic() >= self._report_due
        if not is_due or not context.tenure.held():
            return
        patch = {
            # With the version, a write fails if a later owner has written since.
            "metadata": {"resourceVersion": metric.metadata.resource_version},
            "status": metric_status(self.history, policy, context.state.pods),
        }
        client = context.cluster.client
        await client.patch(NODE_METRICS, context.node_name, patch, subresource="status")
        WRITES.labels(NODE_METRICS.plural).inc()
        self._reported, self._report_due = spec, time.monotonic() + policy.report_every
        self._complaint = ""

    async def _restore(self) -> None:
        """Loads the history that the node's last owner saved, if that is longer than ours."""
        if self._restored or not (cache := self._context.cluster.cache):
            return
        with suppress(CacheError):
            stored = decode_history(await load_history(cache, self._context.node_name))
            ours = self.history
            if stored and stored.node_uid == ours.node_uid and stored.since < ours.since:
                self.history = stored
            self._restored = True

    async def _save(self) -> None:
        context, self._unsaved = self._context, self._unsaved + 1
        is_due = self._restored and self._unsaved >= SAVE_EVERY
        if is_due and context.cluster.cache and context.tenure.held():
            content, epoch = encode_history(self.history), context.tenure.epoch
            with suppress(CacheError, FencedError):
                await save_history(context.cluster.cache, context.node_name, epoch, content)
                self._unsaved = 0

    def _complain(self, reason: str) -> None:
        if reason != self._complaint:
            log.warning("cannot report a NodeMetric", node=self._context.node_name, error=reason)
        self._complaint = reason
