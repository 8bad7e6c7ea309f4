"""Kubelet's checkpoint of prepared claims: the one place that says, for any vendor's DRA device,
which request it was allocated for."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from bayplan.common.kube.objects import Key


class ClaimDevice(NamedTuple):
    claim: Key
    driver: str
    pool: str
    device: str


class _Device(msgspec.Struct):
    PoolName: str = ""
    DeviceName: str = ""
    RequestNames: list[str] | None = None


class _Driver(msgspec.Struct):
    Devices: list[_Device] | None = None


class _Claim(msgspec.Struct):
    Namespace: str
    ClaimName: str
    DriverState: dict[str, _Driver] | None = None


class _Data(msgspec.Struct):
    ClaimInfoStateList: list[_Claim] | None = None


class _File(msgspec.Struct):
    Data: str
    """JSON in a string."""


def read_device_requests(path: Path) -> dict[ClaimDevice, list[str]]:
    """Each device's requests; with none it goes to every container that uses the claim.

    Empty if the file is absent or in another format, as it is before Kubernetes 1.32.
    """
    try:
        data = msgspec.json.decode(path.read_bytes(), type=_File).Data
        claims = msgspec.json.decode(data, type=_Data).ClaimInfoStateList
    except (OSError, msgspec.MsgspecError):
        return {}
    requests: dict[ClaimDevice, list[str]] = {}
    for claim in claims or ():
        name = Key(claim.Namespace, claim.ClaimName)
        for driver, state in (claim.DriverState or {}).items():
            for each in state.Devices or ():
                device = ClaimDevice(name, driver, each.PoolName, each.DeviceName)
                requests.setdefault(device, []).extend(each.RequestNames or ())
    return requests
