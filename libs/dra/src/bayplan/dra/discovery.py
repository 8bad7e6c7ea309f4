"""Follows the version of the DRA API that a driver should use, through upgrades of the cluster."""

import asyncio

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.dra.api import GROUP, ResourceApi, discover, minor_version
from bayplan.dra.problems import Problems

log = structlog.get_logger()
RECHECK_SECONDS = 60.0

UNSUPPORTED_1_31 = (
    "Kubernetes 1.31 has a DRA API of its own, which this driver does not speak; "
    "upgrade to 1.32 or later, or use expose: device-plugin"
)
_DRA_IS_OFF = (
    f"the cluster does not serve {GROUP}, so DRA is off; before Kubernetes 1.34, turn on the "
    f"DynamicResourceAllocation feature gate and {GROUP} in the API server's --runtime-config, "
    "or use expose: device-plugin"
)


class UnsupportedClusterError(Exception):
    """The message says what an operator can do about it."""


class Discovery:
    """Keeps `api` at the best version that the cluster serves, while `run` runs."""

    def __init__(self, kube: KubeClient, problems: Problems) -> None:
        self._kube = kube
        self._problems = problems
        self.api: Latest[ResourceApi | None] = Latest(None)

    async def current(self) -> ResourceApi:
        """Raises ApiError or UnsupportedClusterError."""
        return self.api.value or await self._discover()

    async def run(self) -> None:
        while True:
            try:
                await retrying(f"discover {GROUP}", when=lambda e: isinstance(e, ApiError))(
                    self._discover
                )
            except UnsupportedClusterError:
                await asyncio.sleep(RECHECK_SECONDS / 6)
            else:
                await asyncio.sleep(RECHECK_SECONDS)

    async def _discover(self) -> ResourceApi:
        api = await discover(self._kube)
        if not (api and api.has_drivers):
            problem = UNSUPPORTED_1_31 if await minor_version(self._kube) == 31 else _DRA_IS_OFF
            self.api.set(None)
            self._problems.set("cluster", problem)
            raise UnsupportedClusterError(problem)
        if api != self.api.value:
            log.info("found the DRA API", version=f"{GROUP}/{api.version}")
        self.api.set(api)
        self._problems.set("cluster")
        return api
