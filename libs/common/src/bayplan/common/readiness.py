"""Whether a service can do its job, and if not, what it waits for."""

from bayplan.common.aio.latest import Latest


class Readiness:
    """Ready when no named condition is outstanding. /readyz and gRPC health both read this."""

    def __init__(self, *waiting_for: str) -> None:
        self.outstanding = Latest(frozenset(waiting_for))

    @property
    def ready(self) -> bool:
        return not self.outstanding.value

    def set(self, condition: str, *, met: bool) -> None:
        now = self.outstanding.value
        self.outstanding.set(now - {condition} if met else now | {condition})
