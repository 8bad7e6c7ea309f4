"""Calls to the API server. Objects go out as plain data and come back as the type asked for."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, Generic, Literal, Self, TypeVar

import httpx2 as httpx
import msgspec

from bayplan.common.aio.retry import retrying
from bayplan.common.errors import describe
from bayplan.common.kube.credentials import Credentials, NoClusterError, load_credentials
from bayplan.common.kube.resources import Resource
from bayplan.common.settings import NodeServiceSettings
from bayplan.common.version import VERSION

T = TypeVar("T")
Json = dict[str, Any]
DEADLINE_SECONDS = 10.0
PAGE_SIZE = 500
CONCURRENT_REQUESTS = 16
"""The pool scans every waiting request for each one, so a burst must wait outside it."""
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "apply": "application/apply-patch+yaml",
    "json": "application/json-patch+json",
}
_CONFINED_TO_A_NODE = re.compile(
    r"/api/v1/(namespaces/[^/]+/)?(pods|nodes)(/.*)?"
    r"|/apis/resource\.k8s\.io/[^/]+/(namespaces/[^/]+/)?resource(claims|slices)(/[^/]+)?"
)
"""The paths on which the Node authorizer lets a node reach only what is its own."""
_NOT_THIS_NODES = "no relationship found between node"


class ApiError(Exception):
    """The server refused, or could not be reached, in which case `status` is 0."""

    def __init__(self, status: int, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @classmethod
    def from_response(cls, response: httpx.Response) -> Self:
        try:
            reason = response.json()["message"]
        except (ValueError, LookupError, TypeError):
            reason = response.text[:200].strip()
        asked = response.headers.get("Retry-After", "")
        request = response.request
        return cls(
            response.status_code,
            f"{request.method} {request.url.path}: {response.status_code} {reason}",
            retry_after=float(asked) if asked.isdecimal() else None,
        )


def has_status(error: BaseException, *statuses: int) -> bool:
    return isinstance(error, ApiError) and error.status in statuses


def is_transient(error: BaseException) -> bool:
    return has_status(error, 0, 429, 500, 502, 503, 504)


class _PageMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None = None


class Listing(msgspec.Struct, Generic[T]):
    """Every page of one list, with the version from which a watch can go on."""

    items: list[T]
    resource_version: str


class KubeClient:
    """Calls the API server. Every call has a deadline and raises ApiError; a 429 is retried."""

    def __init__(self, credentials: Credentials, *, field_manager: str = "bayplan") -> None:
        self.credentials = credentials
        self._field_manager = field_manager
        self._http = self._new_pool()
        self._places = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def get(
        self, resource: Resource, name: str, schema: type[T], *, namespace: str = ""
    ) -> T:
        content = await self.request("GET", resource.path(name, namespace=namespace))
        return msgspec.json.decode(content, type=schema)

    async def find(
        self, resource: Resource, name: str, schema: type[T], *, namespace: str = ""
    ) -> T | None:
        """Like `get`, but None for an object that does not exist.

        To a node, so is a claim that none of its pods names: the server won't say if it exists.
        """
        try:
            return await self.get(resource, name, schema, namespace=namespace)
        except ApiError as error:
            if error.status == 404 or (error.status == 403 and _NOT_THIS_NODES in str(error)):
                return None
            raise

    async def list_all(
        self,
        resource: Resource,
        schema: type[T],
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
    ) -> Listing[T]:
        path, decoder = resource.path(namespace=namespace), msgspec.json.Decoder(schema)
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": str(PAGE_SIZE)}
        items: list[T] = []
        while True:
            page = msgspec.json.decode(await self.request("GET", path, query=query), type=_Page)
            items += map(decoder.decode, page.items or ())
            if not page.metadata.next_page:
                return Listing(items, page.metadata.resource_version)
            query["continue"] = page.metadata.next_page

    async def create(
        self, resource: Resource, body: Json, *, name: str = "", subresource: str = ""
    ) -> Json:
        """In the namespace that the body names. `name` is only for a subresource."""
        namespace = body.get("metadata", {}).get("namespace", "")
        path = resource.path(name, namespace=namespace, subresource=subresource)
        return await self._write("POST", path, body)

    async def replace(self, resource: Resource, body: Json, *, subresource: str = "") -> Json:
        name, namespace = body["metadata"]["name"], body["metadata"].get("namespace", "")
        path = resource.path(name, namespace=namespace, subresource=subresource)
        return await self._write("PUT", path, body)

    async def patch(
        self,
        resource: Resource,
        name: str,
        body: object,
        *,
        kind: Literal["merge", "apply", "json"] = "merge",
        namespace: str = "",
        subresource: str = "",
    ) -> Json:
        """An apply takes over the fields that it sets, and leaves other writers' fields alone."""
        path = resource.path(name, namespace=namespace, subresource=subresource)
        force = "true" if kind == "apply" else ""
        return await self._write("PATCH", path, body, _PATCH_TYPES[kind], force=force)

    async def delete(
        self,
        resource: Resource,
        name: str,
        *,
        namespace: str = "",
        preconditions: Mapping[str, str] | None = None,
    ) -> None:
        """Succeeds if the object is already gone. What it owns goes too, even a Job's pod."""
        options = {"preconditions": preconditions, "propagationPolicy": "Background"}
        try:
            await self.request("DELETE", resource.path(name, namespace=namespace), body=options)
        except ApiError as error:
            if error.status != 404:
                raise

    async def served_versions(self, group: str) -> list[str]:
        """Best first; empty where the group is not served."""
        try:
            found = msgspec.json.decode(await self.request("GET", f"/apis/{group}"))
        except ApiError as error:
            if error.status == 404:
                return []
            raise
        return [version["version"] for version in found["versions"]]

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
    ) -> bytes:
        async def send() -> bytes:
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    await self._places.acquire()
            except TimeoutError:
                raise ApiError(0, f"{method} {path}: too many calls are waiting") from None
            try:
                response = await self._http.request(
                    method,
                    path,
                    params=_without_blanks(query),
                    content=None if body is None else msgspec.json.encode(body),
                    headers={"Content-Type": content_type, **self._identity(path)},
                )
            except (httpx.HTTPError, OSError) as error:
                raise ApiError(0, f"{method} {path}: {describe(error)}") from error
            finally:
                self._places.release()
            if not response.is_success:
                raise ApiError.from_response(response)
            return response.content

        return await retrying(f"{method} {path}", when=lambda e: has_status(e, 429), attempts=4)(
            send
        )

    @asynccontextmanager
    async def stream(
        self, path: str, *, query: Mapping[str, str], silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The lines of a long reply. `silence` seconds without a byte is an ApiError."""
        timeout = httpx.Timeout(DEADLINE_SECONDS, read=silence)
        params, headers = _without_blanks(query), self._identity(path)
        try:
            # A pool of its own: a shared one scans every open watch for each request.
            async with (
                self._new_pool() as http,
                http.stream("GET", path, params=params, headers=headers, timeout=timeout) as reply,
            ):
                if not reply.is_success:
                    await reply.aread()
                    raise ApiError.from_response(reply)
                yield _lines(reply)
        except (httpx.HTTPError, OSError) as error:
            raise ApiError(0, f"watch {path}: {describe(error)}") from error

    async def _write(
        self,
        method: str,
        path: str,
        body: object,
        content_type: str = "application/json",
        **query: str,
    ) -> Json:
        query |= {"fieldManager": self._field_manager, "fieldValidation": "Strict"}
        content = await self.request(
            method, path, query=query, body=body, content_type=content_type
        )
        return msgspec.json.decode(content, type=Json)

    def _identity(self, path: str) -> dict[str, str]:
        node = self.credentials.node
        confined = node and _CONFINED_TO_A_NODE.fullmatch(path)
        return {"Impersonate-User": f"system:node:{node}"} if confined else {}

    def _new_pool(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.credentials.server,
            verify=self.credentials.tls,
            auth=self.credentials.auth,
            timeout=DEADLINE_SECONDS,
            # Outlast the pause between bursts: a handshake costs more than several calls.
            limits=httpx.Limits(keepalive_expiry=30),
            headers={
                "User-Agent": f"{self._field_manager}/{VERSION}",
                "Accept-Encoding": "identity",
            },
        )


def optional_client(
    settings: NodeServiceSettings, service: str
) -> AbstractAsyncContextManager[KubeClient | None]:
    """None where no cluster is configured. It does not wait for the API server."""
    try:
        credentials = load_credentials(settings.kubeconfig, as_node=settings.acts_as)
    except NoClusterError:
        return nullcontext()
    return KubeClient(credentials, field_manager=f"bayplan-{service}")


def _without_blanks(query: Mapping[str, str] | None) -> dict[str, str]:
    return {name: value for name, value in (query or {}).items() if value}


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    # httpx's own line reader also splits at U+2028 and its kin, which JSON strings may hold.
    partial = b""
    async for chunk in response.aiter_bytes():
        *whole, partial = (partial + chunk).split(b"\n")
        for line in filter(None, whole):
            yield line
