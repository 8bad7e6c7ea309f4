import sys

import pytest

from testkit.orm_node import orm_node
from testkit.processes import running
from testkit.soak import soak
from testkit.waiting import eventually


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_pods_that_come_and_go_leave_nothing_behind(short_tmp, informer_flags):
    async with orm_node(short_tmp) as node:
        flags = {
            "config": short_tmp / "inventory.yaml",
            "sysroot": short_tmp,
            "kubelet-dir": node.kubelet.layout.root,
            "state-dir": node.state_dir,
            "run-dir": node.run_dir,
            "nri-socket": node.runtime.socket,
            "handler-budget": "10s",
        }
        command = [sys.executable, "-m", "bayplan.orm", *(f"--{k}={v}" for k, v in flags.items())]

        async def lifecycle(number):
            cpu = [None, 1, 3][number % 3]
            pod = await node.run(cpu)
            assert not cpu or len(pod["main"].cpus) == cpu
            await node.delete(pod)
            await eventually(lambda: pod.uid not in node.checkpoint.read_text())

        with running([*command, *informer_flags], log=short_tmp / "orm.log") as orm:
            await eventually(lambda: node.runtime.connected and node.checkpoint.exists(), within=60)
            await node.run()
            await soak(lifecycle, pid=orm.pid, state_dir=node.state_dir)
