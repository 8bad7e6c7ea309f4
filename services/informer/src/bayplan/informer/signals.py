"""Wakes the tasks that care when something about one node changes. Bursts coalesce."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable

from bayplan.common.aio.latest import Waiter
from bayplan.informer.pace import Pace


class Signals:
    """Passes word of a change, by topic and node, to the tasks that wait for it."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._waiters: dict[str, dict[str, list[Waiter]]] = defaultdict(dict)
        self._listeners: dict[str, list[Callable[[str], None]]] = defaultdict(list)

    def send(self, topic: str, node: str) -> None:
        for listener in self._listeners[topic]:
            listener(node)
        for waiter in self._waiters[topic].get(node, ()):
            waiter.set()

    def broadcast(self, topic: str) -> None:
        """Wakes every node's waiters. Each listener is called once, with an empty name."""
        self.send(topic, "")
        for waiters in self._waiters[topic].values():
            for waiter in waiters:
                waiter.set()

    def listen(self, topic: str, listener: Callable[[str], None]) -> None:
        """Call `listener` with the node's name, for every node."""
        self._listeners[topic].append(listener)

    async def changes(
        self, topics: Iterable[str], node: str, *, every: float | None = None
    ) -> AsyncIterator[None]:
        """Yields at once, after each signal, and after about `every` seconds without one."""
        woken = Waiter()
        tables = [self._waiters[topic] for topic in topics]
        for table in tables:
            table.setdefault(node, []).append(woken)
        try:
            while True:
                woken.clear()
                yield
                await woken.wait(self.pace.delay(every) if every else None)
        finally:
            for table in tables:
                table[node].remove(woken)
                if not table[node]:
                    del table[node]
