"""What claims have taken of the devices and their counters."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bayplan.dra.slices import REPLICAS_CAPACITY, Amount, Device, DeviceId, Pool
from bayplan.scheduling.verdict import Pick


class Usage:
    """Counts what claims have taken of each device, capacity and counter. It starts at nothing."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.counters = {key: total for pool in pools for key, total in pool.counters.items()}
        self.whole: Counter[DeviceId] = Counter()
        self._shares: Counter[DeviceId] = Counter()
        self._consumed: dict[tuple[DeviceId, str], Amount] = {}
        self._overdrawn: set[tuple[str, str]] = set()
        self._holders: dict[tuple[str, ...], set[tuple[int, str, int]]] = defaultdict(set)
        self._held = 0

    def left(self, device: Device, capacity: str) -> Amount:
        return device.capacity[capacity].value - self._consumed.get((device.id, capacity), 0)

    def picks_of(self, device: Device) -> int:
        return self.whole[device.id] + self._shares[device.id]

    def has_room(self, device: Device, takes: Mapping[str, Amount]) -> bool:
        """Whether its capacities and counters allow one more pick."""
        if any(self.left(device, name) < amount for name, amount in takes.items()):
            return False
        if not device.consumes or self._shares[device.id]:
            return True
        enough = all(self.counters[key] >= each for key, each in device.consumes.items())
        return enough and device.id[:2] not in self._overdrawn

    def at_most(self, devices: Iterable[Device]) -> int:
        """No more than this many of the devices can be had at once, for their counters' sake."""
        count, drawing = 0, defaultdict(list)
        for device in devices:
            if device.consumes and not self._shares[device.id]:
                key, amount = next(iter(device.consumes.items()))
                drawing[key].append(amount)
            else:
                count += 1
        for key, amounts in drawing.items():
            left = self.counters[key]
            count += sum((left := left - amount) >= 0 for amount in sorted(amounts))
        return count

    def add(self, pick: Pick, sign: int = 1, *, whole: bool = False) -> None:
        """With a `sign` of -1, takes the pick back."""
        device, charged = pick.device, True
        if device.shareable and not whole:
            self._shares[device.id] += sign
            charged = self._shares[device.id] == (sign > 0)  # Once, however many share it.
            for name, amount in pick.takes.items():
                key = device.id, name
                self._consumed[key] = self._consumed.get(key, 0) + sign * amount
        else:
            self.whole[device.id] += sign
        for counter, amount in device.consumes.items() if charged else ():
            self.counters[counter] = self.counters.get(counter, 0) - sign * amount

    def hold(self, pick: Pick, pods: Iterable[str], *, whole: bool = False) -> None:
        """Adds a pick for good. Admin access takes nothing."""
        if pick.admin:
            return
        self.add(pick, whole=whole)
        self._held += 1
        amount = int(pick.takes.get(REPLICAS_CAPACITY, 1)) if pick.device.replicas else 1
        device, holders = pick.device, {(self._held, pod, amount) for pod in pods}
        for key in (device.id, *device.consumes):
            self._holders[key] |= holders
        # While any counter of a pool is overdrawn, the scheduler draws on none of them.
        if any(self.counters[key] < 0 for key in device.consumes):
            self._overdrawn.add(device.id[:2])

    def holders(self, devices: Iterable[Device]) -> Counter[str]:
        """The pods that have these devices, or draw on their counters, and how many each has."""
        keys = {key for device in devices for key in (device.id, *device.consumes)}
        held = {each for key in keys for each in self._holders.get(key, ())}
        found = Counter[str]()
        for _, pod, amount in sorted(held):
            found[pod] += amount
        return found
