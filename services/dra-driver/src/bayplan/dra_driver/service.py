"""Puts the driver together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.events import EventRecorder
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import reporting
from bayplan.dra.helper import Helper
from bayplan.dra_driver.limits.watching import watch_gpus
from bayplan.dra_driver.pci_changes import HardwareInUse, undo_pci_changes
from bayplan.dra_driver.prepare.preparer import Preparer
from bayplan.dra_driver.prepare.repair import Repair
from bayplan.dra_driver.prepare.set_up import SetUp
from bayplan.dra_driver.publish.devices import Publication
from bayplan.dra_driver.server import NodeServer
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.specs import Specs
from bayplan.dra_driver.status.claim_status import keep_claim_status
from bayplan.dra_driver.status.events import ClaimEvents
from bayplan.dra_driver.status.holders import follow_holders
from bayplan.dra_driver.status.report import ClaimsReporter
from bayplan.dra_driver.steps.device_metadata import DeviceMetadata
from bayplan.dra_driver.steps.multus import DescribeToMultus
from bayplan.dra_driver.steps.network.step import MoveInterface, give_all_back, recall_loans
from bayplan.dra_driver.steps.source_hooks import SourceHooks
from bayplan.dra_driver.steps.step import Step
from bayplan.hardware.catalog import catalog
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.live import live_inventory
from bayplan.node.holder_watch import HolderWatch
from bayplan.node.ledger.ledger import door_ledger
from bayplan.node.twins import without_twins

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
    name, node, sysroot = settings.driver_name, settings.node_name, settings.sysroot
    state_dir = settings.state_dir
    folder = state_dir / SERVICE / name
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        kube = await enter(_client(settings))
        helper = _helper(kube, settings)
        parse = (lambda _: inventory) if inventory else None
        in_force = await enter(live_inventory(SERVICE, settings, kube, parse=parse))
        in_use = HardwareInUse(in_force)
        await asyncio.to_thread(recall_loans, settings)
        found = await enter(catalog(in_force, "dra", settings, kube, in_use=in_use))
        pods = PodSources(kube, KubeletLayout(settings.kubelet_dir).pod_resources_socket, node)
        ledger = await enter(door_ledger(settings, "dra", live_pods=pods.live_pods))
        devices = await enter(without_twins(found, ledger.may_be_held, settings, SERVICE))
        reporter = await enter(reporting(SERVICE, settings, readiness))

        recorder = EventRecorder(kube, component=COMPONENT, node_name=node)
        network = MoveInterface(settings, pods.watched, recorder, changed=devices.touch)
        # In the order in which they are applied.
        steps: list[Step] = [
            SourceHooks(in_force, sysroot),
            DescribeToMultus(in_force, sysroot),
            DeviceMetadata(settings.run_dir / SERVICE / name, driver=name, pool=helper.pool),
            network,
        ]
        specs = Specs(settings.cdi_root, driver=name, sysroot=sysroot)
        prepared = PreparedClaims(folder / "claims", specs, devices, ledger, steps)
        try:
            await prepared.load()
        except OSError as error:
            raise ConfigError(f"cannot use the driver's folders: {error}") from None
        in_use.follow(prepared, ledger)
        report = ClaimsReporter(reporter, helper, prepared, devices)

        preparer = Preparer(
            helper=helper,
            prepared=prepared,
            ledger=ledger,
            set_up=SetUp(steps, prepared, folder / "locks", settings.hook_timeout),
            pods=pods,
        )
        repair = Repair(preparer, reporter.leading, reclaim_after=settings.reclaim_after)
        events = ClaimEvents(recorder, helper, prepared, pods)
        watch = HolderWatch(pods.watched, ledger, recorder, reporter, state_dir, "DeviceFailed")
        publication = Publication(helper, prepared, devices)
        server = NodeServer(preparer, publication, events)

        tasks = await enter(Supervisor())
        tasks.start("pod-watch", pods.watched.run)
        tasks.start("read-claims", helper.claims.read_ahead, pods.watched, pods.watched.changes)
        tasks.start("events", recorder.run)
        tasks.start("network", network.run)
        tasks.start("network-refusals", network.report_refusals, reporter)
        tasks.start("offer", prepared.keep_offer_current)
        tasks.start("publication", publication.run)
        tasks.start("report", report.run)
        status = helper, prepared, network.lacking
        tasks.start("claim-status", keep_claim_status, *status, reporter.leading)
        tasks.start("repair-files", repair.follow_files)
        tasks.start("repair-cluster", repair.follow_cluster)
        tasks.start("holders", follow_holders, watch, prepared, devices, pods, events)
        tasks.start("holder-watch", watch.run)
        gpus = settings, prepared, pods, ledger.containers, recorder, report.enforcement
        tasks.start("gpus", watch_gpus, *gpus, reporter.leading)
        # Last in, so first out: calls in flight finish with all the rest running.
        await enter(helper.serving(server, readiness, leading=reporter.leading))
        yield server


async def clean_up(settings: Settings) -> list[str]:
    """Undoes what the driver did to this node, and gives what had to stay. Raises ApiError."""
    problems = await asyncio.to_thread(give_all_back, settings)
    async with _client(settings) as kube:
        await _helper(kube, settings).clean_up()
    claims = settings.state_dir / SERVICE / settings.driver_name / "claims"
    return problems + await undo_pci_changes(settings, claims)


def _client(settings: Settings) -> KubeClient:
    credentials = load_credentials(settings.kubeconfig, as_node=settings.acts_as)
    return KubeClient(credentials, field_manager=COMPONENT)


def _helper(kube: KubeClient, settings: Settings) -> Helper:
    return Helper(
        kube,
        name=settings.driver_name,
        node_name=settings.node_name,
        kubelet_dir=settings.kubelet_dir,
        instance_id=settings.instance_id,
    )
