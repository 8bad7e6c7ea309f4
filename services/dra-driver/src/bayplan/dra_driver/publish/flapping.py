"""Notices devices that keep failing and recovering, which would rewrite the slices without end."""

from bayplan.dra_driver.offer import Offer, Offered

FAILURES = 4
STEADY_SECONDS = 10.0
"""A device flaps from its FAILURES-th failure in a row, each within this long of the last."""


class Flapping:
    """Counts each device's failures. An unplugged device has failed too."""

    def __init__(self) -> None:
        self._healthy: dict[str, Offered] = {}
        self._failures: dict[str, tuple[int, float, Offered]] = {}

    def update(self, offer: Offer, now: float) -> list[Offered]:
        """Gives the devices that flap, in the order of their first failures."""
        healthy = {name: each for name, each in offer.devices.items() if not each.device.fault}
        recent = {name: f for name, f in self._failures.items() if now - f[1] < STEADY_SECONDS}
        for name in self._healthy.keys() - healthy.keys():
            was = self._healthy[name]
            if offer.origins.get(was.resource.name) == was.resource.source_digest:  # Not an edit.
                recent[name] = recent.get(name, (0,))[0] + 1, now, was
        self._healthy, self._failures = healthy, recent
        return [offered for count, _, offered in recent.values() if count >= FAILURES]
