"""What the ORM offers the scheduler, and how it answers kubelet's Prepare and Unprepare."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from bayplan.common.aio.latest import Latest, any_changed, changes_of, versions_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.quantity import units
from bayplan.common.readiness import Readiness
from bayplan.dra.claims import Ref, RefusedError, ResourceClaim
from bayplan.dra.driver import Capacity, DeviceClass, Features, PreparedDevice, SliceDevice
from bayplan.dra.helper import Helper
from bayplan.dra.slices import NUMA_ATTRIBUTES
from bayplan.orm.claims import guard
from bayplan.orm.claims.sentinel import SentinelKeeper
from bayplan.orm.engine import Engine
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import DEVICE_PREFIX, PlacementRefusedError
from bayplan.orm.state.workloads import ENDING
from bayplan.placement import NumaGrant, cpu_step
from bayplan.placement.grants import CLAIMS_DRIVER, capacity_name
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY

CPU_CLASS = DeviceClass(CLAIMS_DRIVER, (f'device.driver == "{CLAIMS_DRIVER}"',))
PREPARE_SECONDS = 20.0
"""How long Prepare waits for a pod that is ending to leave. Kubelet gives up after 45 s, and after
a refusal it waits more than a minute to try again."""
_NO_CAPACITY = (
    "the cluster lacks consumable capacity, which mode claims needs; upgrade to Kubernetes 1.36, "
    "or on 1.35 turn on the feature gate DRAConsumableCapacity"
)
_NO_NRI = "the runtime has not connected over NRI, without which a claim's container cannot start"
Outcome = Sequence[PreparedDevice] | RefusedError


async def withdraw(kube: KubeClient | None, settings: Settings) -> None:
    """For an uninstall: remove the node's slices, sockets and CDI spec. Raises ConfigError."""
    try:
        if kube:
            await helper_for(kube, settings).clean_up()
        guard.spec_file(settings.cdi_folder).unlink(missing_ok=True)
        settings.claims_marker.unlink()
    except (ApiError, OSError) as error:
        raise ConfigError(f"the driver {CLAIMS_DRIVER} cannot be removed: {error}") from None
    with suppress(OSError):
        settings.claims_marker.parent.rmdir()


def helper_for(kube: KubeClient, settings: Settings) -> Helper:
    return Helper(
        kube, name=CLAIMS_DRIVER, node_name=settings.node_name, kubelet_dir=settings.kubelet_dir
    )


class CpuDriver:
    """The DRA driver for CPUs. It keeps no state: claims are in their pods' records."""

    def __init__(self, engine: Engine, kube: KubeClient, settings: Settings) -> None:
        self.changed: Latest[Any] = Latest(None)
        self.health: Latest[Mapping[str, str]] = Latest({})
        self._engine = engine
        self._state = engine.state
        self._settings = settings
        self._helper = helper_for(kube, settings)
        self._sentinel = SentinelKeeper(settings.runtime_socket, engine.state, engine.workloads)
        self._guard_trouble = Latest("")
        self._has_connected = False

    async def run(self) -> None:
        engine, helper, state = self._engine, self._helper, self._state
        connected = engine.workloads.runtime_connected
        causes = state.changes, connected, self._guard_trouble, helper.features
        with suppress(OSError):
            self._settings.claims_marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._settings.claims_marker.touch()
        async with Supervisor() as tasks:
            folder, trouble = self._settings.cdi_folder, self._guard_trouble
            tasks.start("claim-guard", guard.keep_spec, folder, engine.workloads, trouble)
            tasks.start("claim-sentinel", self._sentinel.run)
            tasks.start("claim-retries", self._retry_on_reconnection)
            pods = engine.workloads.pods
            tasks.start("read-claims", helper.claims.read_ahead, pods.value, pods)
            self._follow()
            # The helper gets a Readiness of its own, since pods without claims need the ORM too.
            # Slices wait for kubelet's registration: a pod that came sooner would wait a minute.
            async with helper.serving(self, Readiness(), leading=helper.registered):
                async for _ in changes_of(*causes, helper.registered, helper.problems.by_topic):
                    self._follow()

    async def _retry_on_reconnection(self) -> None:
        """Has kubelet try again to create the containers that the guard stopped meanwhile."""
        connected = self._engine.workloads.runtime_connected
        while await connected.changed(connected.version):
            if connected.value and self._helper.registered.value:
                self._helper.returns.touch()

    def _follow(self) -> None:
        """Update what is offered, and the reason if nothing is.

        Offers begin when the runtime first connects, and stay through its restarts.
        """
        engine, state, features = self._engine, self._state, self._helper.features.value
        self._has_connected |= engine.workloads.runtime_connected.value
        own = self._guard_trouble.value or ("" if self._has_connected else _NO_NRI)
        offers = () if own else tuple(offer for offer in state.offers if offer.cpus)
        self.changed.set((state.mode, offers, cpu_step(state.machine, state.settings)))
        self.health.set({f"{DEVICE_PREFIX}{node.id}": "" for node in state.machine.numa_nodes})
        lacking = _NO_CAPACITY if features and not features.consumable_capacity else ""
        unknown = "" if self._helper.registered.value else "kubelet has not registered the driver"
        obstacles = [own, lacking, *self._helper.problems]
        engine.claims_obstacle.set("; ".join(filter(None, obstacles)) or unknown)

    def devices(self, features: Features) -> Iterator[SliceDevice]:
        _, offers, step = self.changed.value
        return (numa_device(offer, step) for offer in offers)

    def classes(self) -> Sequence[DeviceClass]:
        return [CPU_CLASS] if self._state.mode == "claims" else []

    async def prepare(self, claims: Sequence[Ref]) -> dict[str, Outcome]:
        """Choose and save each claim's CPUs. Those that have some need no API server."""
        deadline = asyncio.get_running_loop().time() + PREPARE_SECONDS
        new = [claim for claim in claims if not self._prepared(claim.uid)]
        refusals: dict[str, RefusedError] = {}
        for uid, claim in (await self._helper.claims.allocated(new) if new else {}).items():
            try:
                if isinstance(claim, RefusedError):
                    raise claim
                await self._hold(claim, deadline)
            except (RefusedError, PlacementRefusedError) as error:
                refusals[uid] = RefusedError(f"bayplan: {error}")
        await self._engine.persist_and_enforce(wait_for_cgroups=False)
        await self._sentinel.until_connected()
        return {each.uid: refusals.get(each.uid) or self._prepared(each.uid) for each in claims}

    async def _hold(self, claim: ResourceClaim, deadline: float) -> None:
        """Place the claim's pod, trying again at each change until the deadline.

        The pod watch may be behind kubelet's, and a deleted pod may still run on the CPUs.
        """
        if all(device.admin for device in claim.allocated_devices(CLAIMS_DRIVER)):
            return
        engine, workloads = self._engine, self._engine.workloads
        while not self._prepared(claim.ref.uid):
            seen = versions_of(workloads.pods)
            known = (each.uid for each in claim.pods if workloads.spec(each.uid))
            refusal = PlacementRefusedError(
                f"claim {claim.ref} is reserved for no pod on this node"
            )
            if uid := next((uid for uid in known if workloads.presence(uid) not in ENDING), None):
                try:
                    await engine.place_claims(uid, claim)
                    return
                except PlacementRefusedError as error:
                    refusal, seen = error, versions_of(self._state.changes)
            left = deadline - asyncio.get_running_loop().time()
            if left <= 0 or not await any_changed(seen, within=left):
                raise refusal

    def _prepared(self, claim_uid: str) -> list[PreparedDevice]:
        return [
            PreparedDevice(
                request=grant.request,
                pool=self._helper.pool,
                name=grant.device,
                cdi_names=(guard.CDI_NAME,),
                share_id=grant.share_id,
            )
            for record in self._state.records.values()
            for grant in record.grants_of(claim_uid)
        ]

    async def unprepare(self, claims: Sequence[Ref]) -> dict[str, RefusedError | None]:
        """Free the claims' CPUs. If a pod still seems to run, the reconciler does that later."""
        engine = self._engine
        for record in self._state.records.values():
            held = any(record.grants_of(claim.uid) for claim in claims)
            if held and not engine.workloads.running(record.uid):
                engine.reconciler.release(record)
        engine.reconciler.wake()
        return dict.fromkeys(claim.uid for claim in claims)


def numa_device(offer: NumaGrant, step: int) -> SliceDevice:
    """The slice's entry for what one NUMA node offers."""
    capacity = {CPU: Capacity(offer.cpus, default=step, minimum=step, step=step)}
    for type_, size in offer.memory.items():
        if size:
            page = 0 if type_ == MEMORY else units(type_.removeprefix(HUGE_PAGES))
            capacity[capacity_name(type_)] = Capacity(size, step=page)
    name = f"{DEVICE_PREFIX}{offer.numa_node}"
    return SliceDevice(
        name=name,
        attributes=dict.fromkeys(NUMA_ATTRIBUTES, offer.numa_node),
        capacity=capacity,
        shareable=True,
    )
