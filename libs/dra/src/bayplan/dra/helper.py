"""Runs a driver: everything between it and kubelet, and between it and the API server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.files import is_served
from bayplan.common.kube.client import KubeClient
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.dra.discovery import Discovery, UnsupportedClusterError
from bayplan.dra.driver import Driver, Features
from bayplan.dra.kubelet.protocols import services_of
from bayplan.dra.kubelet.registration import Registration
from bayplan.dra.kubelet.retries import Retries
from bayplan.dra.kubelet.sockets import Sockets
from bayplan.dra.lookup import ClaimLookup
from bayplan.dra.problems import Problems
from bayplan.dra.publish.classes import ClassPublisher
from bayplan.dra.publish.publisher import SlicePublisher

log = structlog.get_logger()
REGISTRATION_SECONDS = 3.0


class Helper:
    """One instance of the driver `name`, whose pool of devices is named after the node.

    Instances that overlap, as in a rolling update, need different `instance_id`s.
    Raises ConfigError if the sockets' paths would be too long.
    """

    def __init__(
        self,
        kube: KubeClient,
        *,
        name: str,
        node_name: str,
        kubelet_dir: Path,
        instance_id: str = "",
    ) -> None:
        self.name = name
        self.pool = node_name
        self.problems = Problems()
        self.discovery = Discovery(kube, self.problems)
        self.claims = ClaimLookup(kube, self.discovery, driver=name, pool=node_name)
        self.features: Latest[Features | None] = Latest(None)
        """None until this instance has had a class to publish."""
        self.registered = Latest(False)
        """Whether kubelet has accepted this instance."""
        self.returns = Latest(None)
        """Touch it to have kubelet retry the pods that wait for the driver. Registering does."""
        self._kube = kube
        self._sockets = Sockets.of_instance(KubeletLayout(kubelet_dir), name, instance_id)

    @asynccontextmanager
    async def serving(
        self, driver: Driver, readiness: Readiness, *, leading: Latest[bool]
    ) -> AsyncIterator[None]:
        """Answers kubelet until the block is left, and publishes from when `leading` is true.

        Entering waits for neither kubelet nor the API server. Raises ConfigError.
        """
        try:
            self._sockets.make_folders()
        except OSError as error:
            raise ConfigError(f"cannot use the driver's folders: {error}") from None
        retries = Retries(self._kube, self.claims, driver=self.name, node_name=self.pool)
        services = services_of(driver, retries, pool=self.pool)
        registration = Registration(
            sockets=self._sockets,
            problems=self.problems,
            registered=self.registered,
            on_accepted=self.returns.touch,
            kube=self._kube,
            node_name=self.pool,
        )
        # The sockets have a supervisor of their own, so that they close first.
        async with Supervisor() as tasks, Supervisor() as sockets:
            tasks.start("dra-discovery", self.discovery.run)
            tasks.start("dra-readiness", self._report, readiness, driver)
            tasks.start("dra-publish", self._publish, driver, leading)
            tasks.start("dra-retries", retries.run, self.returns)
            sockets.start("dra-sockets", registration.serve, services, readiness)
            sockets.start("dra-other-instances", registration.follow_other_instances)
            await registration.serving.until(bool)
            yield

    async def clean_up(self) -> None:
        """Removes this node's slices and sockets, for an uninstall. Raises ApiError."""
        for each in {self._sockets, *self._sockets.instances()}:
            if is_served(each.endpoint):
                log.warning("an instance still runs, and will publish again", socket=each.endpoint)
            each.remove()
        try:
            api = await self.discovery.current()
        except UnsupportedClusterError:
            return
        slices = SlicePublisher(self._kube, api, self.problems, name=self.name, pool=self.pool)
        log.info("cleaned up", slices=await slices.withdraw())

    async def _publish(self, driver: Driver, leading: Latest[bool]) -> None:
        """Publishes slices and classes, and starts afresh when the API's best version changes."""
        await leading.until(bool)
        # A pod that is scheduled before kubelet knows the driver waits a minute for the next try.
        if self._sockets.layout.pod_resources_socket.exists() and not self.registered.value:
            await self.registered.changed(self.registered.version, within=REGISTRATION_SECONDS)
        kube, problems = self._kube, self.problems
        while True:
            seen, api = self.discovery.api.version, self.discovery.api.value
            async with Supervisor() as tasks:
                if api and api.kubelet_publishes:
                    self.features.set(Features())
                elif api:
                    slices = SlicePublisher(kube, api, problems, name=self.name, pool=self.pool)
                    classes = ClassPublisher(kube, api, problems, node_name=self.pool)
                    tasks.start("slices", slices.run, driver, self.features)
                    tasks.start("device-classes", classes.run, driver)
                await self.discovery.api.changed(seen)

    async def _report(self, readiness: Readiness, driver: Driver) -> None:
        before: set[str] = set()
        try:
            topics, registered = self.problems.by_topic, self.registered
            async for _ in changes_of(driver.changed, topics, registered):
                awaited = {*topics.value.get("cluster", ()), *topics.value.get("kubelet", ())}
                # In a rolling update, the old instance must stay until kubelet knows this one.
                if not registered.value:
                    awaited.add("kubelet to register the driver")
                if not driver.classes():
                    awaited.clear()
                for condition in awaited | before:
                    readiness.set(condition, met=condition not in awaited)
                before = awaited
        finally:
            for condition in before:
                readiness.set(condition, met=True)
