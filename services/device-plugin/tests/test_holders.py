"""Who holds which ids, by kubelet's checkpoint."""

import asyncio

from bayplan.common.aio.tasks import cancel_all
from bayplan.device_plugin.holders import Holders
from bayplan.node.ledger.ledger import door_ledger


async def test_a_read_of_the_checkpoint_that_is_cancelled_is_made_again(kubelet, service):
    kubelet.record("hub", "example.com/slot", "NIC-0")
    async with door_ledger(settings := service.settings(), "device-plugin") as ledger:
        holders = Holders(settings, None, ledger.containers)
        reading = asyncio.create_task(holders.read_checkpoint())
        await asyncio.sleep(0)  # As far as the read itself, where a call from kubelet may end.
        await cancel_all([reading])
        await holders.read_checkpoint()
        assert [each.pod_uid for each in holders] == ["uid-of-hub"]
