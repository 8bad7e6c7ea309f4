"""What is done about a pod that has lost its device, or whose placement was refused."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bayplan.common.flags import Duration


@dataclass(frozen=True)
class Remedy:
    """What is done about a pod in trouble, and after how long."""

    shorthand: ClassVar = "action"
    action: Literal["wait", "evict"] = "wait"
    """Leave the pod where it is, or evict it so that its controller replaces it."""
    after: Duration = 30.0
    """How long the trouble must last before the pod is evicted."""

    @property
    def evict_after(self) -> float | None:
        """In seconds; None if the pod is never evicted."""
        return self.after if self.action == "evict" else None
