"""Creates the DeviceClass of each resource. It never changes or deletes one."""

import time

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, KubeClient, is_transient
from bayplan.common.kube.objects import AnyObject
from bayplan.dra_driver.offer import RESOURCE_ATTRIBUTE, attribute_text
from bayplan.dra_driver.problems import Problems
from bayplan.dra_driver.resource_api import ResourceApi
from bayplan.hardware.catalog import Catalog

log = structlog.get_logger()
RECHECK_SECONDS = 60.0


def canonical_selector(driver: str, resource: str) -> str:
    """The only form that the admission policy lets the driver create."""
    attribute = f'device.attributes["{driver}"].{RESOURCE_ATTRIBUTE}'
    return f'device.driver == "{driver}" && {attribute} == "{attribute_text(resource)}"'


class DeviceClasses:
    def __init__(
        self, kube: KubeClient, api: ResourceApi, problems: Problems, *, driver: str
    ) -> None:
        self._kube = kube
        self._classes = api.classes
        self._driver = driver
        self._problems = problems

    async def run(self, catalog: Latest[Catalog]) -> None:
        checked, at = None, 0.0
        async for current in catalog.watch(repeat_after=RECHECK_SECONDS):
            wanted = [(entry.resource.class_name, name) for name, entry in current.entries.items()]
            if wanted != checked or time.monotonic() - at >= RECHECK_SECONDS:
                checked, at = wanted, time.monotonic()
                found = [await self._check(*each) for each in wanted]
                self._problems.set("classes", *filter(None, found))

    async def _check(self, name: str, resource: str) -> str:
        try:
            return await retrying("create a DeviceClass", when=is_transient)(
                self._ensure, name, resource
            )
        except ApiError as error:
            return f"DeviceClass {name} cannot be created: {error}"

    async def _ensure(self, name: str, resource: str) -> str:
        """What is wrong, if anything. An operator may add selectors and parameters to a class."""
        selector = {"cel": {"expression": canonical_selector(self._driver, resource)}}
        found = await self._kube.find(self._classes, name, AnyObject)
        if found is None:
            body = {
                "apiVersion": self._classes.api_version,
                "kind": "DeviceClass",
                "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "bayplan"}},
                "spec": {"selectors": [selector]},
            }
            try:
                await self._kube.create(self._classes, body)
            except ApiError as error:
                if error.status != 409:  # Every node tries.
                    raise
                found = await self._kube.get(self._classes, name, AnyObject)
            else:
                log.info("created a DeviceClass", name=name)
                return ""
        if selector in (found.spec.get("selectors") or ()):
            return ""
        return (
            f"DeviceClass {name} belongs to someone else: it does not select {resource}. Delete "
            f"it, give the resource another deviceClass in the inventory, or add the selector "
            f"{selector['cel']['expression']}"
        )
