"""Who is calling, and whether they may: the API server decides both."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

import grpc
import structlog
from prometheus_client import Counter

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.callers import Callers
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.rpc.handlers import Context

T = TypeVar("T")
Refusal = tuple[grpc.StatusCode, str]

AUDIENCE = "bayplan-informer"
REVIEWS_PER_ADDRESS = 2
"""So that one caller's flood of tokens cannot keep the others waiting."""
_NO_TOKEN: Refusal = (
    grpc.StatusCode.UNAUTHENTICATED,
    f'send "authorization: Bearer TOKEN", with a token for the audience {AUDIENCE}',
)
_BAD_TOKEN: Refusal = (
    grpc.StatusCode.UNAUTHENTICATED,
    f"the token has expired, is not valid, or is not for the audience {AUDIENCE}",
)

log = structlog.get_logger()
REFUSALS = Counter("bayplan_informer_refusals", "Calls that were not let in.", ["code"])


class Access:
    """Lets a gRPC call in, or ends it with a status that says why not."""

    def __init__(self, client: KubeClient, *, remember: float) -> None:
        self._remember = remember
        self._callers = Callers(client, audience=AUDIENCE, remember=remember)
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()

    async def identify(self, context: Context) -> Json:
        """The caller, as the API server describes them. Ends the call if it knows no such."""
        if not (token := _token(context)):
            await refuse(context, *_NO_TOKEN)
        user = await self._asking(context, self._callers.authenticate(token))
        return user or await refuse(context, *_BAD_TOKEN)

    async def admit(self, context: Context, verb: str, node: str = "") -> None:
        """Ends the call unless the caller may `verb` that node's state, or every node's."""
        if refusal := await self._asking(context, self._refusal(_token(context), verb, node)):
            await refuse(context, *refusal)

    @asynccontextmanager
    async def rechecking(
        self, context: Context, verb: str, node: str
    ) -> AsyncIterator[Latest[Refusal | None]]:
        """For a long call: why it must end, once its token or its right has gone.

        An outage of the API server changes nothing.
        """
        refusal, token = Latest[Refusal | None](None), _token(context)

        async def recheck() -> None:
            while not refusal.value:
                await asyncio.sleep(self._remember)
                with suppress(ApiError, TimeoutError):
                    refusal.set(await self._refusal(token, verb, node))

        async with Supervisor() as tasks:
            tasks.start("recheck-access", recheck)
            yield refusal

    async def _refusal(self, token: str, verb: str, node: str) -> Refusal | None:
        if not token:
            return _NO_TOKEN
        if not (user := await self._callers.authenticate(token)):
            return _BAD_TOKEN
        if await self._callers.authorise(user, verb, node):
            return None
        lack = f"{user['username']} may not {verb} nodestates.bayplan.dev"
        return (
            grpc.StatusCode.PERMISSION_DENIED,
            f"{lack}; the ClusterRole bayplan-reader allows it",
        )

    async def _asking(self, context: Context, review: Coroutine[Any, Any, T]) -> T:
        """The review's outcome, in the caller's turn. Ends the call if there is none."""
        address = context.peer().rpartition(":")[0]
        turns = self._turns.setdefault(address, asyncio.Semaphore(REVIEWS_PER_ADDRESS))
        try:
            with closing(review):
                async with turns:
                    return await review
        except (ApiError, TimeoutError) as error:
            log.warning("cannot check a caller", error=str(error))
            await refuse(
                context, grpc.StatusCode.UNAVAILABLE, "the API server cannot check you now"
            )


def _token(context: Context) -> str:
    metadata = dict(context.invocation_metadata() or ())
    scheme, _, token = str(metadata.get("authorization", "")).partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


async def refuse(context: Context, code: grpc.StatusCode, reason: str) -> NoReturn:
    REFUSALS.labels(code.name).inc()
    await context.abort(code, reason)
