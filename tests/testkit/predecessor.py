"""Stands in for generic-device-plugin where $BAYPLAN_TEST_GENERIC_DEVICE_PLUGIN names no binary.

Like that program, it registers once and never notices that kubelet has stopped listening.

    python -P predecessor.py RESOURCE PATH ID...
"""

import asyncio
import sys
from pathlib import Path

from bayplan.common.rpc.channel import unix_channel
from bayplan.device_plugin import Device, DeviceList, DeviceNode, Server
from bayplan.wire.deviceplugin_v1beta1_pb2 import RegisterRequest
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import RegistrationStub

FOLDER = Path("/var/lib/kubelet/device-plugins")


async def main(resource, path, *ids):
    devices = DeviceList.of(Device(id=id_, nodes=(DeviceNode(path, path),)) for id_ in ids)
    request = RegisterRequest(version="v1beta1", endpoint="old.sock", resource_name=resource)
    async with Server(FOLDER / request.endpoint, devices).serving():
        async with unix_channel(FOLDER / "kubelet.sock") as channel:
            await RegistrationStub(channel).Register(request, timeout=30)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
