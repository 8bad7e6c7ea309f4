"""Finds out how one card's shares can be enforced."""

from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bayplan.dra_driver.limits.cgroup_limits import SetLimit, cgroup_limit
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.node.usage.gpus import open_meter
from bayplan.node.usage.meter import MeterError


class Enforcement(NamedTuple):
    """Who holds a card's containers to their shares."""

    by: Literal["driver", "bayplan", "counted"]
    reason: str = ""
    """Why it is not by a stronger means that the node seemed to have, or should have."""


@dataclass(kw_only=True)
class Means:
    """What a card offers for enforcement, and how its latest use went."""

    set_limit: SetLimit | None = None
    limit_error: str = ""
    meter_error: str = ""

    @property
    def enforcement(self) -> Enforcement:
        if self.set_limit and not self.limit_error:
            return Enforcement("driver")
        if not self.meter_error:
            return Enforcement("bayplan", self.limit_error)
        return Enforcement("counted", self.meter_error)


def find_means(host: Host, device: Device, hierarchy: str) -> Means:
    """Blocks. It leaves nothing open, so that a card with no holders can be reset."""
    try:
        with closing(open_meter(host, device)) as meter:
            if meter.memory({}) is None:
                raise MeterError("the card has no memory of its own")
            return Means(set_limit=cgroup_limit(host, device, hierarchy))
    except MeterError as error:
        return Means(meter_error=str(error))
