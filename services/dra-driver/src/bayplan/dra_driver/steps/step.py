"""The interface of one kind of set-up. `prepare.set_up` runs the steps."""

from dataclasses import dataclass
from typing import Any

from bayplan.common.kube.objects import Pod
from bayplan.dra.claims import Ref
from bayplan.dra_driver.offer import Offer, Offered, Requirement
from bayplan.dra_driver.state.records import Additions, Grant


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a step sets up: one grant of one claim."""

    claim: Ref
    grant: Grant
    offered: Offered
    parameters: Any
    """The claim's opaque parameters, as an instance of the resource's schema. Not trusted."""
    pod: Pod | None
    """The pod that kubelet is starting. None where the API server does not tell, and in repairs."""


class Step(Requirement):
    """Sets a device up for a claim in Prepare, and undoes that in Unprepare.

    What `plan` returns is on disk before `apply` runs, so a crash at any point can be undone. Each
    method must be idempotent, is cancelled after --hook-timeout, and has its device to itself. An
    exception refuses the claim; from `undo`, it withholds the device until a retry succeeds.
    """

    per_device = False
    """Whether claims that share a device share its set-up, which the last to leave then undoes."""
    keeps_own_record = False
    """Whether `undo` can do without the plan, which then need not be on disk before `apply`."""

    async def plan(self, target: Target) -> Any:
        """Gives what `undo` will need, as plain JSON data, and changes nothing.

        Once it has given something other than None, it is not asked again for this grant.
        """
        return None

    async def apply(self, target: Target, saved: Any) -> Additions:
        """Changes the host. It runs again on each repeated Prepare, as after a reboot."""
        return Additions()

    async def undo(self, grant: Grant, saved: Any, offer: Offer) -> None:
        """Reverses however much of `apply` was done. The device may have left the offer.

        `saved` is None if `plan` gave nothing, never ran, or its record was lost.
        """
