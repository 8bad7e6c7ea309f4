"""Real Redis servers in the arrangements that bayplan supports."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import redis

from testkit.processes import free_port, redis_server
from testkit.waiting import wait_for

SLOTS = 16384


@dataclass
class Setup:
    url: str
    servers: list
    """Processes. Under Sentinel, the first is the master."""


def command(server, *words):
    with redis.Redis("127.0.0.1", server.port, decode_responses=True) as client:
        return client.execute_command(*words)


@contextmanager
def standalone():
    with redis_server() as server:
        yield Setup(server.url, [server])


@contextmanager
def sentinel():
    """A master, its replica and one sentinel, which is ready to fail over."""
    with (
        redis_server("--repl-diskless-sync-delay", 0) as master,
        redis_server("--replicaof", "127.0.0.1", master.port) as replica,
        redis_server("--sentinel") as watcher,
    ):
        wait_for(lambda: command(replica, "INFO")["master_link_status"] == "up")
        command(watcher, "SENTINEL", "MONITOR", "main", "127.0.0.1", master.port, 1)
        command(watcher, "SENTINEL", "SET", "main", "down-after-milliseconds", 1000)
        command(watcher, "SENTINEL", "SET", "main", "failover-timeout", 3000)
        wait_for(lambda: "'ok'" in str(command(watcher, "SENTINEL", "REPLICAS", "main")))
        yield Setup(f"redis+sentinel://127.0.0.1:{watcher.port}/main", [master, replica])


@contextmanager
def cluster(shards=3):
    with ExitStack() as stack:
        buses = [free_port() for _ in range(shards)]
        servers = [
            stack.enter_context(redis_server("--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        for index, server in enumerate(servers):
            first, end = SLOTS * index // shards, SLOTS * (index + 1) // shards
            command(server, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            command(server, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for server in servers[1:]:
            command(server, "CLUSTER", "MEET", "127.0.0.1", servers[0].port, buses[0])
        wait_for(lambda: all("state:ok" in str(command(s, "CLUSTER", "INFO")) for s in servers))
        yield Setup(f"redis+cluster://127.0.0.1:{servers[0].port}", servers)
