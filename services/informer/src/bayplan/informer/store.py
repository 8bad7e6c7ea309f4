"""What replicas keep in Redis for each other.

`bayplan:v1:state:{node}` is a hash of `epoch`, `counter` and `state` (a NodeState). A change is
announced on the channel of the same name. `bayplan:v1:history:{node}` is the node's usage history.
Both are written by a script that refuses a writer whose epoch is older than the stored one.
"""

from collections.abc import Sequence

from google.protobuf.message import DecodeError
from prometheus_client import Counter

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.common.reports.view import FRESH, STALE
from bayplan.informer.cache import Cache
from bayplan.informer.redis_client import cache_key

HEARTBEAT_SECONDS = 10.0
STALE_AFTER_SECONDS = 35.0
STATE_SECONDS = 120
HISTORY_SECONDS = 24 * 3600
MAX_HISTORY_BYTES = 8 << 20

_FENCE = """
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then redis.call('DEL', KEYS[1]) end
local stored = redis.call('HMGET', KEYS[1], 'epoch', 'counter')
if (tonumber(stored[1]) or 0) > tonumber(ARGV[1]) then return -1 end
"""
_WRITE_STATE = f"""{_FENCE}
if stored[1] ~= ARGV[1] or stored[2] ~= ARGV[2] then
  if ARGV[3] == '' then return 0 end
  redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'counter', ARGV[2], 'state', ARGV[3])
  redis.call('PUBLISH', KEYS[1], '')
end
return redis.call('EXPIRE', KEYS[1], {STATE_SECONDS})
"""
_WRITE_HISTORY = f"""{_FENCE}
redis.call('SET', KEYS[2], ARGV[2], 'EX', {HISTORY_SECONDS})
return 1
"""
FENCED = Counter("bayplan_informer_fenced_writes", "Writes refused for a later owner's sake.")


class FencedError(Exception):
    """Another replica has taken the node since this one did."""


def state_key(node: str) -> str:
    return cache_key("state", node)


def history_key(node: str) -> str:
    return cache_key("history", node)


async def save_state(
    cache: Cache, node: str, revision: tuple[int, int], content: bytes = b""
) -> bool:
    """Without content, only renews the expiry: false if Redis turns out not to have the state."""
    return await _write(cache, _WRITE_STATE, [state_key(node)], *revision, content)


async def save_history(cache: Cache, node: str, epoch: int, content: bytes) -> None:
    await _write(cache, _WRITE_HISTORY, [state_key(node), history_key(node)], epoch, content)


async def _write(cache: Cache, script: str, keys: list[str], *arguments: int | bytes) -> bool:
    async with cache.connection() as redis:
        outcome = await redis.eval(script, len(keys), *keys, *arguments)
    if outcome == -1:
        FENCED.inc()
        raise FencedError(keys[0])
    return bool(outcome)


async def load_states(cache: Cache, nodes: Sequence[str]) -> dict[str, NodeState]:
    """Those that are there and whole. One whose owner has gone quiet has not synced."""
    async with cache.connection() as redis:
        read = redis.pipeline(transaction=False)
        for node in nodes:
            read.hget(state_key(node), "state")
            read.ttl(state_key(node))
        replies = await read.execute(raise_on_error=False)
    states = {}
    for node, content, left in zip(nodes, replies[::2], replies[1::2], strict=True):
        if not isinstance(content, bytes) or not isinstance(left, int):
            continue
        try:
            state = NodeState.FromString(content)
        except DecodeError:
            continue
        if state.name == node:
            if STATE_SECONDS - left > STALE_AFTER_SECONDS:
                mark_out_of_date(state)
            states[node] = state
    return states


def mark_out_of_date(state: NodeState) -> None:
    state.has_synced = False
    for report in state.reports:
        if report.freshness == FRESH:
            report.freshness = STALE


async def load_history(cache: Cache, node: str) -> bytes:
    """Empty where there is none. Content past the limit is cut off, and so reads as damaged."""
    async with cache.connection() as redis:
        read = redis.pipeline(transaction=False)
        read.getrange(history_key(node), 0, MAX_HISTORY_BYTES - 1)
        (content,) = await read.execute(raise_on_error=False)
    return content if isinstance(content, bytes) else b""
