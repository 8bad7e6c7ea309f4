"""Finds which version of resource.k8s.io the cluster serves, and what it can do."""

import asyncio
from dataclasses import dataclass

import msgspec
import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import Resource
from bayplan.dra_driver.problems import Problems

log = structlog.get_logger()
GROUP = "resource.k8s.io"
KUBERNETES_1_30 = "v1alpha2"
_BEST_FIRST = ("v1", "v1beta2", "v1beta1", KUBERNETES_1_30)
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


@dataclass(frozen=True)
class ResourceApi:
    version: str

    @property
    def kubelet_publishes(self) -> bool:
        """In 1.30 kubelet writes the slices, and there are no DeviceClasses."""
        return self.version == KUBERNETES_1_30

    @property
    def claims(self) -> Resource:
        return Resource(GROUP, self.version, "resourceclaims")

    @property
    def slices(self) -> Resource:
        return Resource(GROUP, self.version, "resourceslices")

    @property
    def classes(self) -> Resource:
        return Resource(GROUP, self.version, "deviceclasses")


class Discovery:
    """Follows the served version through upgrades of the cluster, while `run` runs."""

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
        served = await self._kube.served_versions(GROUP)
        api = next((ResourceApi(version) for version in _BEST_FIRST if version in served), None)
        if api is None:
            problem = UNSUPPORTED_1_31 if await self._is_1_31() else _DRA_IS_OFF
            self.api.set(None)
            self._problems.set("cluster", problem)
            raise UnsupportedClusterError(problem)
        if api != self.api.value:
            log.info("found the DRA API", version=f"{GROUP}/{api.version}")
        self.api.set(api)
        self._problems.set("cluster")
        return api

    async def _is_1_31(self) -> bool:
        version = msgspec.json.decode(await self._kube.request("GET", "/version"), type=Json)
        return str(version.get("gitVersion", "")).startswith("v1.31.")
