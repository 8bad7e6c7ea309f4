"""Kubelet's answers, never older than its last allocation, for at most half of its rate limit."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import grpc
from prometheus_client import Counter

from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.channel import unix_channel
from bayplan.podresources.admissions import Admissions, Stamp
from bayplan.wire import podresources_v1_pb2 as v1

T = TypeVar("T")

# Kubelet allows 100 calls a second in bursts of 10. These give at most 50 in any one second.
CALLS_PER_SECOND = 45
BURST = 5
DEADLINE_SECONDS = 5.0

CALLS = Counter(
    "bayplan_podresources_kubelet_calls", "Calls made to kubelet's socket.", ["method", "code"]
)


class CallBudget:
    """A token bucket whose callers wait their turn."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._full_at = 0.0

    async def take(self) -> None:
        async with self._turn:
            wait = self._full_at - (BURST - 1) / CALLS_PER_SECOND - time.monotonic()
            if wait > 0:
                await asyncio.sleep(wait)
            self._full_at = max(self._full_at, time.monotonic()) + 1 / CALLS_PER_SECOND


@dataclass(frozen=True)
class _Outcome(Generic[T]):
    began: float
    stamp: Stamp | None
    result: T | grpc.aio.AioRpcError


class FreshCall(Generic[T]):
    """One of kubelet's methods, with an empty request, shared by any number of callers."""

    def __init__(self, kubelet: "Kubelet", method: str, parse: Callable[[bytes], T]) -> None:
        self._kubelet = kubelet
        self._method = method
        self._parse = parse
        self._channel = unix_channel(kubelet.socket)
        self._calling = asyncio.Lock()
        self._last: _Outcome[T] | None = None

    async def answer(self, *, cached: bool = True) -> T:
        """An unchanged answer is the same object as before. Raises kubelet's AioRpcError."""
        asked = time.monotonic()
        outcome = self._usable(asked, cached)
        if not outcome:
            async with self._calling:
                outcome = self._usable(asked, cached) or await self._call()
                self._last = outcome
        if isinstance(outcome.result, grpc.aio.AioRpcError):
            raise outcome.result.with_traceback(None)
        return outcome.result

    async def close(self) -> None:
        await self._channel.close()

    def _usable(self, asked: float, cached: bool) -> _Outcome[T] | None:
        last = self._last
        if last is None or last.began > asked:
            return last
        young = cached and asked - last.began < self._kubelet.max_age
        return last if young and last.stamp == self._kubelet.admissions.stamp() else None

    async def _call(self) -> _Outcome[T]:
        give_up = time.monotonic() + DEADLINE_SECONDS
        while True:
            await self._kubelet.budget.take()
            began, stamp = time.monotonic(), self._kubelet.admissions.settled_stamp()
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            call = self._channel.unary_unary(f"/{self._method}")
            try:
                result = self._parse(await call(b"", timeout=DEADLINE_SECONDS))
            except grpc.aio.AioRpcError as error:
                CALLS.labels(self._method, error.code().name).inc()
                if _is_rate_limit(error) and began < give_up:
                    continue
                if error.code() is grpc.StatusCode.UNAVAILABLE:
                    # The old channel would go on failing, during its back-off, with kubelet back.
                    old, self._channel = self._channel, unix_channel(self._kubelet.socket)
                    await old.close()
                # UNKNOWN is kubelet's considered answer, and keeps as well as any other.
                return _Outcome(began, stamp if _is_refusal(error) else None, error)
            CALLS.labels(self._method, "OK").inc()
            if self._last and self._last.result == result:
                return _Outcome(began, stamp, self._last.result)
            return _Outcome(began, stamp, result)


class Kubelet:
    """The calls that podresources makes. They share one budget."""

    def __init__(self, layout: KubeletLayout, admissions: Admissions, *, max_age: float) -> None:
        self.socket = layout.pod_resources_socket
        self.admissions = admissions
        self.max_age = max_age
        self.budget = CallBudget()
        self.pods = FreshCall(self, "v1.PodResourcesLister/List", _parse_pods)
        # On the wire, the old version's answer is a subset of the new one's.
        self.v1alpha1_pods = FreshCall(self, "v1alpha1.PodResourcesLister/List", _parse_pods)
        self.allocatable = FreshCall(
            self, "v1.PodResourcesLister/GetAllocatableResources", _parse_totals
        )
        self._nameless_get = FreshCall(self, "v1.PodResourcesLister/Get", bytes)

    async def check_get_is_served(self) -> None:
        """Raises kubelet's error if its Get is switched off, as it is by default before 1.34."""
        try:
            await self._nameless_get.answer()
        except grpc.aio.AioRpcError as error:
            if not (error.details() or "").endswith("not found"):
                raise

    async def close(self) -> None:
        for call in (self.pods, self.v1alpha1_pods, self.allocatable, self._nameless_get):
            await call.close()


def _is_rate_limit(error: grpc.aio.AioRpcError) -> bool:
    # An answer above the size limit has the same code, and asking again would not help.
    too_large = "larger than max" in (error.details() or "")
    return error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and not too_large


def _is_refusal(error: grpc.aio.AioRpcError) -> bool:
    return error.code() in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNIMPLEMENTED)


# Kubelet answers in the random order of Go's maps. Sorted, equal states give equal answers.


def _parse_pods(data: bytes) -> v1.ListPodResourcesResponse:
    answer = v1.ListPodResourcesResponse.FromString(data)
    answer.pod_resources.sort(key=lambda pod: (pod.namespace, pod.name))
    for pod in answer.pod_resources:
        for container in pod.containers:
            _sort(container)
            for claim in container.dynamic_resources:
                claim.claim_resources.sort(key=lambda device: device.driver_name)
    return answer


def _parse_totals(data: bytes) -> v1.AllocatableResourcesResponse:
    answer = v1.AllocatableResourcesResponse.FromString(data)
    _sort(answer)
    return answer


def _sort(holder: v1.ContainerResources | v1.AllocatableResourcesResponse) -> None:
    if holder.cpu_ids:
        holder.cpu_ids.sort()
    if holder.devices:
        holder.devices.sort(key=lambda entry: entry.SerializeToString())
    if holder.memory:
        holder.memory.sort(key=lambda entry: entry.SerializeToString())
