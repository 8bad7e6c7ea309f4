"""Who is calling, and whether they may: the API server decides both."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import grpc
import msgspec
import structlog
from prometheus_client import Counter

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import Resource
from bayplan.common.rpc.handlers import Context

AUDIENCE = "bayplan-informer"
TOKEN_REVIEWS = Resource("authentication.k8s.io", "v1", "tokenreviews")
ACCESS_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews")
MAX_REMEMBERED = 4096
CONCURRENT_REVIEWS = 8
REVIEW_SECONDS = 10.0

log = structlog.get_logger()
REFUSALS = Counter("bayplan_informer_refusals", "Calls that were not let in.", ["code"])


class Access:
    """Only consent is remembered, so a new binding works at once."""

    def __init__(self, client: KubeClient, *, remember: float) -> None:
        self._remember = remember
        self._client = client
        self._reviews = asyncio.Semaphore(CONCURRENT_REVIEWS)
        self._consents: dict[bytes, tuple[float, Json]] = {}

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
            user = await self._authenticate(token.strip())
            allowed = user is not None and await self._authorise(user, verb, node)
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
                    allowed.set(await self._authorise(user, verb, node))

        async with Supervisor() as tasks:
            tasks.start("recheck-access", recheck)
            yield allowed

    async def _authenticate(self, token: str) -> Json | None:
        spec = {"token": token, "audiences": [AUDIENCE]}
        status = await self._review(TOKEN_REVIEWS, spec, consent="authenticated")
        # An authenticator that knows nothing of audiences answers with none.
        return status.get("user") if AUDIENCE in status.get("audiences", ()) else None

    async def _authorise(self, user: Json, verb: str, node: str) -> bool:
        wanted = {"group": "bayplan.dev", "resource": "nodestates", "verb": verb, "name": node}
        spec: Json = {field: user[field] for field in ("uid", "groups", "extra") if field in user}
        spec |= {"user": user["username"], "resourceAttributes": wanted}
        return bool(await self._review(ACCESS_REVIEWS, spec, consent="allowed"))

    async def _review(self, resource: Resource, spec: Json, *, consent: str) -> Json:
        """The review's status if it consents, else nothing."""
        key = hashlib.sha256(msgspec.json.encode(spec)).digest()
        until, remembered = self._consents.get(key, (0.0, {}))
        if time.monotonic() < until:
            return remembered
        async with asyncio.timeout(REVIEW_SECONDS), self._reviews:
            review = await self._client.create(resource, {"spec": spec})
        status: Json = review.get("status", {})
        self._consents.pop(key, None)
        if not status.get(consent):
            return {}
        self._consents[key] = time.monotonic() + self._remember, status
        if len(self._consents) > MAX_REMEMBERED:
            del self._consents[next(iter(self._consents))]
        return status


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
