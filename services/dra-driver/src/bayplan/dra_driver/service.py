"""Puts the driver together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.files import is_served
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.events import EventRecorder
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import reporting
from bayplan.dra_driver.device_classes import DeviceClasses
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.hooks import Hooks
from bayplan.dra_driver.lookup import ClaimLookup
from bayplan.dra_driver.notices import Notices
from bayplan.dra_driver.preparer import Preparer
from bayplan.dra_driver.problems import Problems
from bayplan.dra_driver.protocols import services_of
from bayplan.dra_driver.publisher import SlicePublisher
from bayplan.dra_driver.recovery import Recovery
from bayplan.dra_driver.registration import Registration
from bayplan.dra_driver.repair import Repair
from bayplan.dra_driver.report import ClaimsReporter
from bayplan.dra_driver.resource_api import Discovery, UnsupportedClusterError
from bayplan.dra_driver.server import NodeServer
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.sockets import Sockets
from bayplan.dra_driver.specs import Specs
from bayplan.dra_driver.status import Status
from bayplan.dra_driver.witnesses import Witnesses
from bayplan.hardware.catalog import catalog
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.live import live_inventory
from bayplan.node.ledger.ledger import door_ledger

log = structlog.get_logger()
SERVICE = "dra-driver"
COMPONENT = f"bayplan-{SERVICE}"


@asynccontextmanager
async def node_server(
    settings: Settings, readiness: Readiness | None = None, *, inventory: Inventory | None = None
) -> AsyncIterator[NodeServer]:
    """Runs the whole driver until the block is left. `inventory` stands in for `settings.config`.

    Entering waits for neither kubelet nor the API server. Raises ConfigError.
    """
    readiness = readiness or Readiness()
    driver, node, layout = (
        settings.driver_name,
        settings.node_name,
        KubeletLayout(settings.kubelet_dir),
    )
    sockets = Sockets.of_instance(layout, driver, settings.instance_id)
    folder = settings.state_dir / SERVICE / driver
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        kube = await enter(_client(settings))
        parse = (lambda _: inventory) if inventory else None
        in_force = await enter(live_inventory(settings, kube, parse=parse))
        devices = await enter(catalog(in_force, "dra", settings, kube))
        witnesses = Witnesses(kube, layout.pod_resources_socket, node)
        ledger = await enter(door_ledger(settings, "dra", live_pods=witnesses.live_pods))
        reporter = await enter(reporting(SERVICE, settings, readiness))

        specs = Specs(settings.cdi_root, driver=driver, sysroot=settings.sysroot)
        holdings = Holdings(folder / "claims", specs, devices, ledger)
        report = ClaimsReporter(reporter, holdings, driver=driver, pool=node)
        holdings.on_change, holdings.on_settled = report.describe_claim, report.publish
        try:
            sockets.make_folders()
            await holdings.load()
        except OSError as error:
            raise ConfigError(f"cannot use the driver's folders: {error}") from None

        problems = Problems()
        discovery = Discovery(kube, problems)
        lookup = ClaimLookup(kube, discovery)
        events = EventRecorder(kube, component=COMPONENT, node_name=node)
        preparer = Preparer(
            holdings=holdings,
            hooks=Hooks(
                folder / "locks", in_force, sysroot=settings.sysroot, timeout=settings.hook_timeout
            ),
            lookup=lookup,
            recovery=Recovery(holdings, witnesses, lookup, driver=driver, pool=node),
            witnesses=witnesses,
            driver=driver,
            pool=node,
        )
        notices = Notices(events, holdings, witnesses, discovery)
        server = NodeServer(preparer, notices)
        repair = Repair(preparer, reporter.leading, problems, reclaim_after=settings.reclaim_after)
        registration = Registration(
            sockets, services_of(server), problems, readiness=readiness, kube=kube, node_name=node
        )
        status = Status(holdings, problems, registration.registered, report, readiness)
        status.update()

        async def lead() -> None:
            await reporter.leading.until(bool)
            async with Supervisor() as duties:
                duties.start("device-faults", notices.follow_faults)
                await _keep_cluster_objects(kube, discovery, holdings, problems, settings)

        tasks = await enter(Supervisor())
        tasks.start("discovery", discovery.run)
        tasks.start("pod-watch", witnesses.watch.run)
        tasks.start("events", events.run)
        tasks.start("offer", holdings.keep_offer_current)
        tasks.start("status", status.run)
        tasks.start("repair-files", repair.follow_files)
        tasks.start("repair-cluster", repair.follow_cluster)
        tasks.start("lead", lead)
        # Its own supervisor stops it first, so calls in flight finish with all the rest running.
        serving = await enter(Supervisor())
        serving.start("dra-sockets", registration.serve)
        serving.start("other-instances", registration.follow_other_instances)
        await registration.serving.until(bool)
        yield server


async def clean_up(settings: Settings) -> None:
    """Removes this node's slices and sockets. Raises ApiError."""
    layout = KubeletLayout(settings.kubelet_dir)
    ours = Sockets.of_instance(layout, settings.driver_name, settings.instance_id)
    for sockets in {ours, *ours.instances()}:
        if is_served(sockets.endpoint):
            log.warning("an instance still runs, and will publish again", socket=sockets.endpoint)
        sockets.remove()
    problems = Problems()
    async with _client(settings) as kube:
        try:
            api = await Discovery(kube, problems).current()
        except UnsupportedClusterError:
            return
        slices = SlicePublisher(
            kube, api, problems, driver=settings.driver_name, node_name=settings.node_name
        )
        log.info("cleaned up", slices=await slices.withdraw())


def _client(settings: Settings) -> KubeClient:
    return KubeClient(load_credentials(settings.kubeconfig), field_manager=COMPONENT)


async def _keep_cluster_objects(
    kube: KubeClient,
    discovery: Discovery,
    holdings: Holdings,
    problems: Problems,
    settings: Settings,
) -> None:
    """Starts afresh whenever the cluster's best version of the API changes."""
    driver, node = settings.driver_name, settings.node_name
    while True:
        seen, api = discovery.api.version, discovery.api.value
        async with Supervisor() as tasks:
            if api and not api.kubelet_publishes:
                slices = SlicePublisher(kube, api, problems, driver=driver, node_name=node)
                classes = DeviceClasses(kube, api, problems, driver=driver)
                tasks.start("slices", partial(slices.run, holdings.offer))
                tasks.start("device-classes", partial(classes.run, holdings.catalog))
            await discovery.api.changed(seen)
