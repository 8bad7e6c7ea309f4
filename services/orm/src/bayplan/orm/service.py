"""Starts and stops the ORM's tasks."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor, wait_at_most
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import KubeClient, optional_client
from bayplan.common.kube.events import EventRecorder
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import Reporter, reporting
from bayplan.hardware.inventory.live import live_inventory
from bayplan.node.containers.live import NodeContainers
from bayplan.node.eviction.evictor import Eviction, Evictor
from bayplan.node.pods import NodePods
from bayplan.node.usage.cpus import record_cpu_usage
from bayplan.orm.decide.announcer import Announcer
from bayplan.orm.decide.live_config import usable_machine
from bayplan.orm.decide.locality import Locator
from bayplan.orm.decide.slices import Slices
from bayplan.orm.enforce.cgroups import CgroupTree
from bayplan.orm.enforce.kubelet_managers import KubeletManagers
from bayplan.orm.engine import Engine
from bayplan.orm.manager import Manager
from bayplan.orm.nri.plugin import NriPlugin
from bayplan.orm.plugins.registration import serve_register, watch_folder
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import StoredState

COMPONENT = "bayplan-orm"
PATIENCE_SECONDS = 5.0
"""How long start-up waits for the runtime, which knows best what runs, before doing without."""
LISTING_SECONDS = 2.0
"""How long start-up waits for pods and slices. A container placed without them stays put."""
_FIRST_PASS = "a first look at the node's containers"


@asynccontextmanager
async def running_manager(
    settings: Settings, readiness: Readiness | None = None
) -> AsyncIterator[Manager]:
    """The whole ORM, until the block is left. Leaving changes no container.

    While another instance runs on the node, this one stands by. Raises ConfigError.
    """
    readiness = readiness or Readiness()
    readiness.set(_FIRST_PASS, met=False)
    machine = await asyncio.to_thread(usable_machine, settings, CgroupTree(settings.cgroups))
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        client = await enter(optional_client(settings, "orm"))
        inventory = await enter(live_inventory("orm", settings, client, resources=False))
        reporter = await enter(reporting("orm", settings, readiness))
        helpers = await enter(Supervisor())
        events = EventRecorder(client, component=COMPONENT, node_name=settings.node_name)
        helpers.start("events", events.run)
        slices = None
        if client:
            slices = Slices(client, settings.node_name, settings.sysroot)
            helpers.start("slice-watch", slices.run)
        layout = KubeletLayout(settings.kubelet_dir)
        kubelet = await enter(PodResourcesClient(layout.pod_resources_socket))
        await (managers := KubeletManagers(kubelet)).ask()
        helpers.start("kubelet-managers", managers.run, layout.pod_resources_socket)
        engine = Engine(
            settings,
            machine=machine,
            inventory=inventory,
            kubelet_manager=managers.static,
            locator=None
            if settings.devices_provider == "none"
            else Locator(layout, kubelet, slices),
            slices=slices,
            announcer=Announcer(events, settings.node_name),
            reporter=reporter,
        )
        stack.callback(engine.enforcer.close)
        await asyncio.to_thread(engine.store.load)  # A newer format must stop the process.
        pods = None
        tasks = await enter(Supervisor())
        if client:
            pods = watch = NodePods(client, settings.node_name, on_change=engine.pod_changed)
            engine.workloads.api_configured = True
            engine.workloads.api_current = lambda: watch.connected.value
            tasks.start("pod-watch", pods.run)
            evictor = Evictor(pods, events, reporter, settings.state_dir)
            tasks.start("evictor", evictor.run)
            tasks.start("on-refusal", _evict_stranded, engine, evictor)
        tasks.start("cpu-usage", record_cpu_usage, reporter, settings.run_dir)
        tasks.start("lead", _lead, engine, settings, client, reporter, readiness, pods, slices)
        yield Manager(engine)


async def _lead(
    engine: Engine,
    settings: Settings,
    client: KubeClient | None,
    reporter: Reporter,
    readiness: Readiness,
    pods: NodePods | None,
    slices: Slices | None,
) -> None:
    """Wait until this is the node's active instance, then restore the state and start the work."""
    if not reporter.leading.value and not await reporter.leading.changed(0, within=1):
        readiness.set(_FIRST_PASS, met=True)  # A rolling update waits for this to stop the other.
        await reporter.leading.until(bool)
    with suppress(TimeoutError):
        async with asyncio.timeout(LISTING_SECONDS):
            if pods:
                await pods.synced.until(bool)
            if slices:
                await slices.listed.until(bool)
    state, workloads, reconciler = engine.state, engine.workloads, engine.reconciler
    stored = await asyncio.to_thread(engine.store.load)
    state.restore(stored or StoredState())
    registry, sysroot = engine.broker.registry, settings.sysroot
    nri = NriPlugin(settings, engine)
    async with Supervisor() as tasks:
        tasks.start("checkpoint", engine.store.run, state)
        tasks.start("nri", nri.run)
        tasks.start("reconcile", reconciler.run, settings.reconcile_period)
        tasks.start("cgroups", reconciler.follow_cgroups, NodeContainers(settings.cgroups))
        tasks.start("reloads", engine.enforcer.follow_reloads, lambda: reconciler.enforcing)
        tasks.start("plugin-keepers", engine.syncs.run)
        tasks.start("register", serve_register, registry, settings.registration_socket, sysroot)
        tasks.start("plugin-folder", watch_folder, registry, settings.registration_folder, sysroot)
        tasks.start("claims", _serve_claims, engine, client, settings)
        causes: list[Latest[Any]] = [
            workloads.runtime_connected,
            engine.config.inventory,
            engine.config.kubelet_manager,
            registry.plugins,
            engine.syncs.allocated,
        ]
        tasks.start("wake", _on_change, tuple(causes), reconciler.wake)
        causes += [
            state.changes,
            engine.config.changes,
            engine.enforcer.outcome,
            engine.syncs.rounds,
            engine.store.trouble,
            reconciler.unseen,
            engine.claims_obstacle,
            engine.annotated_pods,
        ]
        tasks.start("publish", _on_change, causes, engine.publish)

        if settings.runtime_socket.exists():
            await wait_at_most(PATIENCE_SECONDS, reconciler.rebuilt.until(bool))
        elif pods:
            await wait_at_most(PATIENCE_SECONDS, pods.synced.until(bool))
        if pods and not pods.synced.value and not workloads.informed:
            readiness.set(_FIRST_PASS, met=True)
            await pods.synced.until(bool)
        if pods or not settings.runtime_socket.exists():
            workloads.informed = True
            await reconciler.once()
        readiness.set(_FIRST_PASS, met=True)
        await asyncio.Event().wait()


async def _serve_claims(engine: Engine, client: KubeClient | None, settings: Settings) -> None:
    """Run the DRA driver once the mode has ever been `claims`: kubelet needs it to unprepare."""
    await engine.reconciler.rebuilt.until(bool)
    if not (
        settings.claims_marker.exists() or any(r.by_claim for r in engine.state.records.values())
    ):
        await engine.state.changes.until(lambda _: engine.state.mode == "claims")
    if not client:
        engine.claims_obstacle.set("there is no API server; give --kubeconfig")
        return
    # Only here, so that nodes in other modes don't pay for the kit's memory.
    from bayplan.orm.claims.driver import CpuDriver

    try:
        await CpuDriver(engine, client, settings).run()
    except ConfigError as error:
        engine.claims_obstacle.set(str(error))
        raise


async def _evict_stranded(engine: Engine, evictor: Evictor) -> None:
    """Under `onRefusal: evict`, hand refused pods back to their controllers."""
    causes = engine.state.changes, engine.config.inventory, engine.turned_away
    async for _ in changes_of(*causes, engine.workloads.pods):
        after = engine.config.placement.on_refusal.evict_after
        evictor.want(
            Eviction(each.uid, f"its placement is refused: {each.decision.reason}", after)
            for each in engine.stranded()
            if after is not None
        )


async def _on_change(causes: Sequence[Latest[Any]], act: Callable[[], None]) -> None:
    async for _ in changes_of(*causes):
        act()
