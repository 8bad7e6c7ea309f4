"""How everything in bayplan backs off."""

import random
from collections.abc import Callable

import structlog
import tenacity

from bayplan.common.errors import describe

log = structlog.get_logger()
LONGEST_RETRY_AFTER = 60.0


def backoff(failures: int, *, first: float = 0.05, longest: float = 5.0) -> float:
    """Seconds to pause after so many failures in a row, jittered so that nodes spread out."""
    return min(longest, first * 2.0 ** min(failures - 1, 30)) * random.uniform(0.5, 1)


def retrying(
    operation: str,
    *,
    when: Callable[[BaseException], bool],
    attempts: int | None = None,
    first: float = 0.05,
    longest: float = 5.0,
) -> tenacity.AsyncRetrying:
    """Retry the errors that `when` picks, then raise the last. None for `attempts` means for ever.

    An error's `retry_after` attribute, in seconds, sets the least pause.
    """

    def pause(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None) or 0
        own = backoff(state.attempt_number, first=first, longest=longest)
        return own + min(float(asked), LONGEST_RETRY_AFTER)

    def note(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if error and is_worth_logging(state.attempt_number):
            log.warning(
                "retrying", operation=operation, attempt=state.attempt_number, error=describe(error)
            )

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and when(e)),
        stop=tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never,
        wait=pause,
        before_sleep=note,
        reraise=True,
    )


def is_worth_logging(failures: int) -> bool:
    """True for failure 1, 2, 4, 8 and so on: a long outage must not fill the log."""
    return failures.bit_count() == 1
