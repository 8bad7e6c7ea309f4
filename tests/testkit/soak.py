"""Holds that a service's footprint is flat over many pod lifecycles."""

import os
from pathlib import Path

import redis

from testkit.waiting import eventually

LIFECYCLES = 5000
WARM_UP = 1000
ALLOWED_GROWTH = {"resident KiB": 2048, "descriptors": 2, "state bytes": 64, "Redis keys": 0}
"""Memory may grow by 0.5 KiB a lifecycle, less than one leaked pod; counters may gain digits."""


def footprint(pid, state_dir=None, redis_url=None):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    found = {
        "resident KiB": pages * os.sysconf("SC_PAGESIZE") // 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }
    if state_dir:
        found["state bytes"] = sum(p.stat().st_size for p in state_dir.rglob("*") if p.is_file())
    if redis_url:
        with redis.Redis.from_url(redis_url) as client:
            found["Redis keys"] = client.dbsize()
    return found


async def soak(lifecycle, *, pid, state_dir=None, redis_url=None):
    """`await lifecycle(n)` takes a new pod from creation to removal. `pid` runs the service."""
    for number in range(LIFECYCLES):
        if number == WARM_UP:
            before = footprint(pid, state_dir, redis_url)
        await lifecycle(number)

    def flat():
        now = footprint(pid, state_dir, redis_url)
        grown = [name for name in now if now[name] - before[name] > ALLOWED_GROWTH[name]]
        assert not grown, f"{', '.join(grown)} grew: from {before} to {now}"
        return now

    after = await eventually(flat)
    print(f"after {WARM_UP} lifecycles: {before}\nafter {LIFECYCLES} lifecycles: {after}")
