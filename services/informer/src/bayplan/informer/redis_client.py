"""Connects to Redis or Valkey: standalone, Sentinel or Cluster.

    redis://user:password@host:6379/0        rediss://… for TLS, with ?ssl_ca_certs=FILE
    redis+sentinel://user@a:26379,b:26379/name-of-master/0
    redis+cluster://user@a:6379,b:6379
    unix:///path/to/socket

`$(POD_NAMESPACE)` in a URL stands for that variable, as kubelet expands nothing in a ConfigMap.

The `redis` package is slow to load, so it is imported only where it is used.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import parse_qsl, unquote, urlsplit

from bayplan.common.errors import causes

if TYPE_CHECKING:
    from redis.asyncio import Redis

DEADLINE_SECONDS = 2.0
_SCHEMES = ["unix"] + [
    f"redis{s}{kind}" for kind in ("", "+sentinel", "+cluster") for s in ("", "s")
]
_NAMESPACE = "$(POD_NAMESPACE)"
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class _Servers(NamedTuple):
    kind: str
    hosts: list[tuple[str, int]]
    master: str
    options: dict[str, Any]


def cache_key(kind: str, node: str, *rest: str) -> str:
    """Versioned, and hash-tagged so that one node's keys share a Cluster slot."""
    return ":".join(["bayplan", "v1", kind, f"{{{node}}}", *rest])


def check_redis_url(url: str) -> str:
    """Raises ValueError. The message never repeats the URL, which may hold a password."""
    _parse(url)
    return url


def _parse(url: str) -> _Servers:
    namespace = os.environ.get("POD_NAMESPACE", "")
    if _NAMESPACE in url and not namespace:
        raise ValueError(f"it has {_NAMESPACE}, but that variable is not set")
    parts = urlsplit(url.replace(_NAMESPACE, namespace))
    if parts.scheme not in _SCHEMES:
        raise ValueError(f"it must start with one of {', '.join(f'{s}://' for s in _SCHEMES)}")
    scheme, _, kind = parts.scheme.partition("+")
    options: dict[str, Any] = dict(parse_qsl(parts.query))
    if unknown := options.keys() - set(_TLS_OPTIONS if scheme == "rediss" else ()):
        raise ValueError(f"unknown option {min(unknown)}; rediss takes {', '.join(_TLS_OPTIONS)}")
    options["username"] = unquote(parts.username or "") or None
    options["password"] = unquote(parts.password or "") or None
    if scheme == "unix":
        return _Servers("unix", [], "", {**options, "unix_socket_path": unquote(parts.path)})
    options["ssl"] = scheme == "rediss"
    default_port = 26379 if kind == "sentinel" else 6379
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    if not all(host.hostname for host in hosts) or (len(hosts) > 1 and not kind):
        raise ValueError("it needs one host, or several with +sentinel or +cluster")
    path = [part for part in parts.path.split("/") if part]
    if kind == "sentinel" and not path:
        raise ValueError("it needs the master's name: redis+sentinel://host:26379/name")
    master = path.pop(0) if kind == "sentinel" else ""
    if path:
        if kind == "cluster" or len(path) > 1 or not path[0].isdecimal():
            raise ValueError("its path may only be a database number, and Cluster has none")
        options["db"] = int(path[0])
    try:
        addresses = [(host.hostname or "", host.port or default_port) for host in hosts]
    except ValueError:
        raise ValueError("a port is not a number from 0 to 65535") from None
    return _Servers(kind, addresses, master, options)


@asynccontextmanager
async def connect_redis(url: str, *, password_file: Path | None = None) -> AsyncIterator["Redis"]:
    """Connects on first use. Every command has a deadline and is tried once.

    A Cluster client is typed as a plain one: commands on one node's keys work alike on both.
    """
    from redis.asyncio import Redis, Sentinel
    from redis.asyncio.cluster import ClusterNode, RedisCluster
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import NoPermissionError, RedisClusterException

    kind, hosts, master, options = _parse(url)
    if password_file:
        options["password"] = password_file.read_text().strip()
    options |= {
        "socket_timeout": DEADLINE_SECONDS,
        "socket_connect_timeout": DEADLINE_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }
    async with AsyncExitStack() as stack:
        if kind == "cluster":
            nodes = [ClusterNode(host, port) for host, port in hosts]
            # Following a MOVED reply counts as a retry.
            options["retry"] = Retry(NoBackoff(), 2)
            client = cast("Redis", RedisCluster(startup_nodes=nodes, **options))
        elif kind == "sentinel":
            shared = {k: v for k, v in options.items() if k not in ("username", "password", "db")}
            sentinel = Sentinel(hosts, sentinel_kwargs=shared, **options)
            for watcher in sentinel.sentinels:
                stack.push_async_callback(watcher.aclose)
            client = sentinel.master_for(master)
        elif kind == "unix":
            client = Redis(**options)
        else:
            client = Redis(host=hosts[0][0], port=hosts[0][1], **options)
        stack.push_async_callback(client.aclose)
        try:
            yield client
        except RedisClusterException as error:
            # The client words a refused CLUSTER SLOTS as "Cluster mode is not enabled".
            for cause in causes(error):
                if isinstance(cause, NoPermissionError):
                    raise NoPermissionError(str(cause)) from None
            raise


def heed_cancellation() -> None:
    """Call it after commands in a loop, or the task may never stop.

    The client sends through `asyncio.wait_for`, which before Python 3.12 swallows a cancellation
    that arrives just as the send completes.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def is_cache_error(error: BaseException) -> bool:
    """Whether Redis, or the way to it, is at fault."""
    from redis.exceptions import RedisClusterException, RedisError

    return isinstance(error, RedisError | RedisClusterException | OSError)
