"""Creates a driver's DeviceClasses, and keeps their extended resource names. It deletes none."""

import json
import time

import structlog

from bayplan.common.aio.retry import backoff, retrying
from bayplan.common.kube.client import ApiError, Json, KubeClient, has_status, is_transient
from bayplan.common.kube.objects import AnyObject, Node
from bayplan.common.kube.resources import NODES
from bayplan.common.quantity import units
from bayplan.dra.api import ResourceApi, minor_version
from bayplan.dra.classes import DeviceClass, zero_removal
from bayplan.dra.driver import Driver
from bayplan.dra.problems import Problems

log = structlog.get_logger()
RECHECK_SECONDS = 60.0
NAMED_LABEL = "bayplan.dev/extended-resource"
"""Marks a class whose name a driver set. The admission policy checks such classes' names."""
_FIELD = "extendedResourceName"
_OUTDATED = (
    "If the inventory's ConfigMap does have that name, the API server has stopped following it "
    "since an earlier install (kubernetes#130887), until it restarts. "
)


class ClassPublisher:
    """Keeps a driver's DeviceClasses. Every node runs one, so another may always write first."""

    def __init__(
        self, kube: KubeClient, api: ResourceApi, problems: Problems, *, node_name: str
    ) -> None:
        self._kube = kube
        self._classes = api.classes
        self._problems = problems
        self._node_name = node_name

    async def run(self, driver: Driver) -> None:
        checked, due, failures = None, 0.0, 0
        while True:
            seen, wanted = driver.changed.version, list(driver.classes())
            if wanted != checked or time.monotonic() >= due:
                failures = failures + 1 if wanted == checked else 1
                found = list(filter(None, [await self._check(each) for each in wanted]))
                self._problems.set("classes", *found)
                # The admission policy may see an edit of the inventory a moment after the driver.
                pause = backoff(failures, first=1, longest=RECHECK_SECONDS)
                checked, due = wanted, time.monotonic() + (pause if found else RECHECK_SECONDS)
            await driver.changed.changed(seen, within=due - time.monotonic())

    async def _check(self, wanted: DeviceClass) -> str:
        """What is wrong, if anything."""
        try:
            return await retrying("publish a DeviceClass", when=_is_worth_retrying)(
                self._ensure, wanted
            )
        except ApiError as error:
            return f"DeviceClass {wanted.name} cannot be created: {error}"

    async def _ensure(self, wanted: DeviceClass) -> str:
        """Creates the class if it is missing, and gives what is wrong with it, if anything.

        Selectors and parameters that an operator has added are left as they are.
        """
        selectors = [{"cel": {"expression": each}} for each in wanted.selectors]
        found = await self._kube.find(self._classes, wanted.name, AnyObject)
        if found is None:
            labels = {"app.kubernetes.io/managed-by": "bayplan"}
            body = {
                "apiVersion": self._classes.api_version,
                "kind": "DeviceClass",
                "metadata": {"name": wanted.name, "labels": labels},
                "spec": {"selectors": selectors},
            }
            await self._kube.create(self._classes, body)
            log.info("created a DeviceClass", name=wanted.name)
            found = await self._kube.get(self._classes, wanted.name, AnyObject)
        if absent := [s for s in wanted.selectors if s not in DeviceClass.of(found).selectors]:
            return (
                f"DeviceClass {wanted.name} belongs to someone else. Delete it, give the resource "
                f"another deviceClass in the inventory, or add the selector {absent[0]}"
            )
        return await self._keep_name(found, wanted.extended_resource)

    async def _keep_name(self, found: AnyObject, name: str) -> str:
        """Sets or removes the class's extended resource name, unless an operator set that name."""
        current, ours = found.spec.get(_FIELD, ""), NAMED_LABEL in found.metadata.labels
        if current == name or (current and not ours):
            return await self._leftover_zero(name) if name and current == name else ""
        try:
            if name and not await self._cluster_keeps_names(found, name):
                return ""
            if name and (rival := await self._class_named(name)):
                return (
                    f"pods that ask for {name} get the devices of DeviceClass {rival}, not those "
                    f"of {found.metadata.name}; remove that class's {_FIELD}, or set "
                    "extendedResource: false in the inventory"
                )
            await self._kube.patch(self._classes, found.metadata.name, _naming(name))
        except ApiError as error:
            if _is_worth_retrying(error):
                raise
            by_hand = json.dumps({"spec": {_FIELD: name or None}})
            doubt = _OUTDATED if "inventory-names" in str(error) else ""
            return (
                f"the {_FIELD} of DeviceClass {found.metadata.name} cannot be set: {error}. {doubt}"
                f"To set it yourself: kubectl patch deviceclass {found.metadata.name} --type=merge "
                f"-p '{by_hand}'"
            )
        log.info("set a class's extended resource", name=found.metadata.name, resource=name)
        return await self._leftover_zero(name) if name else ""

    async def _cluster_keeps_names(self, found: AnyObject, name: str) -> bool:
        """Whether DRAExtendedResource is on: in a dry run, a server without it drops the field."""
        try:
            reply = await self._kube.request(
                "PATCH",
                self._classes.path(found.metadata.name),
                query={"dryRun": "All", "fieldValidation": "Ignore"},
                body={"spec": {_FIELD: name}},
                content_type="application/merge-patch+json",
            )
        except ApiError as error:
            if error.status == 422:  # The admission policy saw the field, so it was kept.
                return True
            raise
        return _FIELD in json.loads(reply)["spec"]

    async def _class_named(self, name: str) -> str:
        """The class that has this extended resource name. A newer class would take it away."""
        classes = (await self._kube.list_all(self._classes, AnyObject)).items
        return next((c.metadata.name for c in classes if c.spec.get(_FIELD) == name), "")

    async def _leftover_zero(self, name: str) -> str:
        if await minor_version(self._kube) != 34:
            return ""
        node = await self._kube.get(NODES, self._node_name, Node)
        if units(node.status.capacity.get(name, 1)):
            return ""
        return (
            f"Kubernetes 1.34 schedules no pod that asks for {name} while the node's status lists "
            "it, even at 0. Five minutes after the device plugin gave it up, run: "
            + zero_removal(self._node_name, name)
        )


def _naming(name: str) -> Json:
    """A merge patch, in which None removes a field."""
    label = "true" if name else None
    return {"metadata": {"labels": {NAMED_LABEL: label}}, "spec": {_FIELD: name or None}}


def _is_worth_retrying(error: BaseException) -> bool:
    return is_transient(error) or has_status(error, 409)
