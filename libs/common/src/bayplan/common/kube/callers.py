"""Who is calling a service, and whether they may read a node's state: the API server decides."""

import asyncio
import hashlib
import time

import msgspec

from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.resources import Resource

TOKEN_REVIEWS = Resource("authentication.k8s.io", "v1", "tokenreviews")
ACCESS_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews")
MAX_REMEMBERED = 4096
CONCURRENT_REVIEWS = 8
REVIEW_SECONDS = 10.0


class Callers:
    """Asks the API server about callers. It remembers only consent, so a new right works now.

    Both questions raise ApiError or TimeoutError where the API server gives no answer.
    """

    def __init__(self, client: KubeClient, *, audience: str, remember: float) -> None:
        self._client = client
        self._audience = audience
        self._remember = remember
        self._reviews = asyncio.Semaphore(CONCURRENT_REVIEWS)
        self._consents: dict[bytes, tuple[float, Json]] = {}

    async def authenticate(self, token: str) -> Json | None:
        """The token's user, if it is valid and for this audience; with none, for the server."""
        spec = {"token": token, "audiences": [self._audience] if self._audience else []}
        status = await self._review(TOKEN_REVIEWS, spec, consent="authenticated")
        # An authenticator that knows nothing of audiences answers with none.
        meant = not self._audience or self._audience in status.get("audiences", ())
        return status.get("user") if meant else None

    async def authorise(self, user: Json, verb: str, node: str, subresource: str = "") -> bool:
        """Whether RBAC lets the user `verb` this node's nodestates.bayplan.dev."""
        wanted = {"group": "bayplan.dev", "resource": "nodestates", "verb": verb, "name": node}
        wanted["subresource"] = subresource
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
