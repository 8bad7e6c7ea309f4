"""Named functions that are told of changes. A burst is delivered once, with the latest state."""

import enum
import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import structlog

from bayplan.common.kube.client import Json
from bayplan.informer.objects import PodMeta
from bayplan.informer.plugin import POLLED, PluginContext, PluginState

log = structlog.get_logger()


class RegisterType(enum.Enum):
    """The kinds of change that a callback can be registered for."""

    NODE_SLO_SPEC = "node_slo"
    """The payload is the merged spec."""
    ALL_PODS = "pods"
    """No payload. Also after every successful poll of kubelet."""
    NODE_TOPOLOGY = "topology"
    """The payload is the NodeResourceTopology."""
    NODE_METADATA = "node"
    """The payload is the Node: at first sight, and when its labels or annotations change."""


@dataclass(frozen=True)
class CallbackTarget:
    """What every callback is given beside its payload: the node's pods and host applications."""

    pods: tuple[PodMeta, ...]
    host_applications: list[Json]


Callback = Callable[[RegisterType, Any, CallbackTarget], object]
"""A function or a coroutine function. Its arguments are its own copies."""


async def deliver(
    kind: RegisterType, callbacks: dict[str, tuple[str, Callback]], context: PluginContext
) -> None:
    """The one worker of a type: calls its functions in the order in which they were registered."""
    state, about_pods = context.state, kind is RegisterType.ALL_PODS
    told: dict[str, object] = {}
    async for _ in context.changes(kind.value, *([POLLED] if about_pods else [])):
        for name, (description, function) in list(callbacks.items()):
            payload = None if about_pods else getattr(state, kind.value)
            before, told[name] = told.get(name), _news(kind, state)
            if not about_pods and (payload is None or before == told[name]):
                continue
            target = CallbackTarget(state.pods, (state.node_slo or {}).get("hostApplications", []))
            try:
                outcome = function(kind, deepcopy(payload), deepcopy(target))
                if inspect.isawaitable(outcome):
                    await outcome
            except Exception:
                log.exception("a callback failed", callback=name, purpose=description)


def _news(kind: RegisterType, state: PluginState) -> object:
    if kind is RegisterType.NODE_METADATA and state.node:
        metadata = state.node.metadata
        return metadata.uid, metadata.labels, metadata.annotations
    return getattr(state, kind.value)
