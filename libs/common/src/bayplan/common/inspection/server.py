"""Gives a node service's pages to callers whom RBAC lets read that node."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

import structlog

from bayplan.common.errors import CommandError, ConfigError, describe
from bayplan.common.inspection.pages import Page, PageError, node_audience
from bayplan.common.kube.callers import Callers
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.settings import ServiceSettings

REMEMBER_SECONDS = 30.0
REMEMBER_SCRAPER_SECONDS = 300.0
log = structlog.get_logger()


@dataclass(eq=False)
class Inspection:
    """Checks callers, and gives them pages. At the first one, `stack` gets a client to close."""

    settings: ServiceSettings
    pages: Mapping[str, Page]
    stack: AsyncExitStack

    def __post_init__(self) -> None:
        self._audience = node_audience(self.settings.node_name)

    async def answer(self, page: str, token: str) -> tuple[HTTPStatus, bytes]:
        try:
            if not (token and (user := await self._readers.authenticate(token))):
                advice = f"send a token for the audience {self._audience}"
                return HTTPStatus.UNAUTHORIZED, advice.encode()
            if not await self._readers.authorise(user, "get", self.settings.node_name):
                lack = f"{user['username']} may not get nodestates.bayplan.dev"
                advice = f"{lack}; the ClusterRole bayplan-reader allows it"
                return HTTPStatus.FORBIDDEN, advice.encode()
        except (ApiError, ConfigError, TimeoutError) as error:
            log.warning("cannot check a caller", error=describe(error))
            return HTTPStatus.SERVICE_UNAVAILABLE, b"it cannot check your token; its log says why"
        if page not in self.pages:
            return HTTPStatus.NOT_FOUND, f"its pages are {', '.join(self.pages)}".encode()
        try:
            return HTTPStatus.OK, await self.pages[page](self.settings)
        except (PageError, CommandError, ConfigError, OSError) as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, describe(error).encode(errors="replace")

    async def may_scrape(self, token: str) -> bool:
        """Whether this token may read the metrics that name pods. In doubt, it may not."""
        try:
            user = await self._scrapers.authenticate(token)
            node = self.settings.node_name
            return bool(user and await self._scrapers.authorise(user, "get", node, "metrics"))
        except (ApiError, ConfigError, TimeoutError) as error:
            log.warning("cannot check a caller", error=describe(error))
            return False

    @cached_property
    def _readers(self) -> Callers:
        return Callers(self._client, audience=self._audience, remember=REMEMBER_SECONDS)

    @cached_property
    def _scrapers(self) -> Callers:
        # Prometheus takes its token from a Secret, and such a token has no audience of its own.
        return Callers(self._client, audience="", remember=REMEMBER_SCRAPER_SECONDS)

    @cached_property
    def _client(self) -> KubeClient:
        return self.stack.push_async_exit(KubeClient(load_credentials(self.settings.kubeconfig)))
