"""Who is calling, and whether they may: the API server decides both."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import grpc
import structlog
from prometheus_client import Counter

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.callers import Callers
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.rpc.handlers import Context

AUDIENCE = "bayplan-informer"

log = structlog.get_logger()
REFUSALS = Counter("bayplan_informer_refusals", "Calls that were not let in.", ["code"])


class Access:
    """Lets a gRPC call in, or ends it with a status that says why not."""

    def __init__(self, client: KubeClient, *, remember: float) -> None:
        self._remember = remember
        self._callers = Callers(client, audience=AUDIENCE, remember=remember)

    async def admit(self, context: Context, verb: str, node: str = "") -> Json:
        """The caller, as the API server describes them. Ends the call if they may not."""
        metadata = dict(context.invocation_metadata() or ())
        scheme, _, token = str(metadata.get("authorization", "")).partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            await refuse(
                context,
                grpc.StatusCode.UNAUTHENTICATED,
                f'send "authorization: Bearer TOKEN", with a token for the audience {AUDIENCE}',
            )
        try:
            user = await self._callers.authenticate(token.strip())
            allowed = user is not None and await self._callers.authorise(user, verb, node)
        except (ApiError, TimeoutError) as error:
            log.warning("cannot check a caller", error=str(error))
            await refuse(
                context, grpc.StatusCode.UNAVAILABLE, "the API server cannot check you now"
            )
        if user is None:
            await refuse(
                context,
                grpc.StatusCode.UNAUTHENTICATED,
                f"the token has expired, is not valid, or is not for the audience {AUDIENCE}",
            )
        if not allowed:
            await deny(context, user, verb)
        return user

    @asynccontextmanager
    async def rechecking(self, user: Json, verb: str, node: str) -> AsyncIterator[Latest[bool]]:
        """For a long call: whether the caller still may. An outage changes nothing."""
        allowed = Latest(True)

        async def recheck() -> None:
            while True:
                await asyncio.sleep(self._remember)
                with suppress(ApiError, TimeoutError):
                    allowed.set(await self._callers.authorise(user, verb, node))

        async with Supervisor() as tasks:
            tasks.start("recheck-access", recheck)
            yield allowed


async def refuse(context: Context, code: grpc.StatusCode, reason: str) -> NoReturn:
    REFUSALS.labels(code.name).inc()
    await context.abort(code, reason)


async def deny(context: Context, user: Json, verb: str) -> NoReturn:
    await refuse(
        context,
        grpc.StatusCode.PERMISSION_DENIED,
        f"{user['username']} may not {verb} nodestates.bayplan.dev; "
        "the ClusterRole bayplan-reader allows it",
    )
