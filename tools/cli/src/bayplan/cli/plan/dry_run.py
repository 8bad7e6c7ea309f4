"""Places pods one after another on a simulated node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bayplan.cli.machine.survey import Survey
from bayplan.cli.plan.devices import FreeDevices, GivenDevice, LackError, Share
from bayplan.cli.workloads.manifests import Claim, Manifest
from bayplan.common.kube.objects import Container
from bayplan.common.quantity import parse_quantity, units
from bayplan.hardware.topology import Machine
from bayplan.node.claims import includes
from bayplan.placement import (
    ContainerPlacement,
    Decision,
    DeviceLocality,
    Holdings,
    NumaGrant,
    Settings,
    allocatable_cpus,
    claimable,
    cpu_step,
    plan_pod,
    pod_request,
)
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.request import CPU

IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"
"""With a DeviceClass's name after it, asks for its devices in a container's limits."""


@dataclass(frozen=True)
class PlannedPod:
    manifest: Manifest
    decision: Decision
    devices: Mapping[str, Sequence[GivenDevice]] = field(default_factory=dict)
    """By container."""
    unknown: Sequence[str] = ()
    """The resources, DeviceClasses and claims that the plan had to leave out."""


@dataclass
class _Draft:
    """What one pod has been given so far."""

    devices: dict[str, list[GivenDevice]] = field(default_factory=dict)
    grants: dict[str, list[NumaGrant]] = field(default_factory=dict)
    sharers: dict[str, str] = field(default_factory=dict)
    """Containers that name the same claimed CPUs as an earlier one, and which."""
    claims: dict[tuple[str, str], dict[str, Share]] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    unknown: dict[str, None] = field(default_factory=dict)

    def leave_out(self, name: str, why: str) -> None:
        self.unknown[name] = self.notes[why] = None


@dataclass(kw_only=True)
class SimulatedNode:
    machine: Machine
    settings: Settings
    mode: str
    devices: FreeDevices
    extended: Mapping[str, bool]
    """The resources that a container can have by its limits; true for those of a device plugin."""
    counted_elsewhere: frozenset[str] = frozenset()
    """Resources that the node has, but of which no device is known."""
    holdings: Holdings = field(default_factory=Holdings)
    _shared_claims: dict[tuple[str, str], dict[str, Share]] = field(default_factory=dict)

    def place(self, manifest: Manifest, *, keep: bool = True) -> PlannedPod:
        """Claims first, as the scheduler does; then kubelet's devices; then the ORM's CPUs."""
        draft = _Draft()
        try:
            with self.devices.trying() as give_back:
                self._give_devices(manifest, draft)
                decision = self._decide(manifest, draft)
                if not (decision.admitted and keep):
                    give_back()
        except LackError as error:
            return PlannedPod(manifest, self.refusal(manifest, str(error)), {}, [*draft.unknown])
        if decision.admitted and keep:
            self.holdings = self.holdings.adding(decision)
            self._shared_claims |= draft.claims
        decision = replace(decision, flags=(*decision.flags, *draft.notes))
        given = draft.devices if decision.admitted else {}
        return PlannedPod(manifest, decision, given, [*draft.unknown])

    def refusal(self, manifest: Manifest, reason: str) -> Decision:
        containers = tuple(
            ContainerPlacement(name=c.name, init=c.init)
            for c in pod_request(manifest.pod).containers
        )
        policy = self.settings.topology_policy.value
        return Decision(
            admitted=False, reason=reason, topology_policy=policy, containers=containers
        )

    def _give_devices(self, manifest: Manifest, draft: _Draft) -> None:
        spec = manifest.pod.spec
        claimed = {
            name: self._allocate(claim, manifest.pod.metadata.namespace, draft)
            for name, claim in manifest.claims.items()
        }
        reusable: list[GivenDevice] = []
        first_users: dict[tuple[str, str], str] = {}
        for container in (*spec.init_containers, *spec.containers):
            ends = container in spec.init_containers and container.restart_policy != "Always"
            own = self._extended_resources(container, reusable, draft)
            reusable += own if ends else ()
            shares = {
                (use.name, request): share
                for use in container.resources.claims
                for request, share in claimed.get(use.name, {}).items()
                if includes([use.request], request)
            }
            draft.devices[container.name] = own + [d for s in shares.values() for d in s.devices]
            for key, share in shares.items():
                if share.grants and key in first_users:
                    draft.sharers[container.name] = first_users[key]
                elif share.grants:
                    draft.grants.setdefault(container.name, []).extend(share.grants)
                    first_users |= {} if ends else {key: container.name}

    def _extended_resources(
        self, container: Container, reusable: list[GivenDevice], draft: _Draft
    ) -> list[GivenDevice]:
        """As in kubelet, an init container's devices go to the containers that follow it."""
        given = []
        for name, quantity in container.resources.requested.items():
            if "/" not in name or not (count := units(quantity)):
                continue
            implicit = name.startswith(IMPLICIT_RESOURCE)
            served_as = self.devices.classes.get(name.removeprefix(IMPLICIT_RESOURCE))
            if not (served_as if implicit else name in self.extended):
                if name not in self.counted_elsewhere:
                    draft.leave_out(name, f"no inventory says where {name} is, so it is left out")
                continue
            resource = served_as or name
            reused = [device for device in reusable if device.resource == resource][:count]
            for device in reused:
                reusable.remove(device)
            by_plugin = self.extended.get(name)
            free_cpus = self._free_cpus() if by_plugin else None
            given += reused + self.devices.take(resource, count - len(reused), free_cpus=free_cpus)
            if not by_plugin:
                self._note_choice(resource, draft)
        return given

    def _allocate(self, claim: Claim, namespace: str, draft: _Draft) -> dict[str, Share]:
        if claim.requests is None:
            why = f"{claim.source} is not in the files, so its devices are left out"
            draft.leave_out(claim.source, why)
            return {}
        key = namespace, claim.source
        if claim.shared and (found := self._shared_claims.get(key) or draft.claims.get(key)):
            if any(share.grants for share in found.values()):
                raise LackError(f"claim {claim.source} has CPUs, so it serves only one pod")
            return found
        classes = {choice.class_name for each in claim.requests.values() for choice in each}
        for name in sorted(classes - self.devices.classes.keys() - {CLAIMS_DRIVER}):
            why = f"no inventory says where DeviceClass {name} is, so it is left out"
            draft.leave_out(f"DeviceClass {name}", why)
        if claim.unchecked:
            draft.notes[
                f"{claim.source} has selectors or constraints that are not all evaluated"
            ] = None
        wants_cpus = CLAIMS_DRIVER in classes
        limits = claimable(self.machine, self.settings, self.holdings) if wants_cpus else ()
        shares = self.devices.allocate(claim, limits)
        for name, share in shares.items():
            if share.devices and not any(name.partition("/")[0] in g for g in claim.together):
                self._note_choice(share.devices[0].resource, draft)
        if claim.shared:
            draft.claims[key] = shares
        return shares

    def _note_choice(self, resource: str, draft: _Draft) -> None:
        if len(self.devices.free(resource)) > 1:
            note = f"{resource} is on several nodes, and the cluster may choose another"
            draft.notes[note] = None

    def _free_cpus(self) -> dict[int, int]:
        free = allocatable_cpus(self.machine, self.settings) - self.holdings.cpus
        nodes = self.machine.node_cpus.items() if self.mode != "observe" else ()
        return {node: len(cpus & free) for node, cpus in nodes if node is not None}

    def _decide(self, manifest: Manifest, draft: _Draft) -> Decision:
        pod, given = manifest.pod, [d for devices in draft.devices.values() for d in devices]
        localities = {name: [*map(_locality, devices)] for name, devices in draft.devices.items()}
        mode = "claims" if draft.grants else self.mode
        request = pod_request(pod, mode=mode, devices=localities, grants=draft.grants)
        spare = [
            _locality(device)
            for resource in dict.fromkeys(device.resource for device in given)
            for device in self.devices.spares(resource, len(given))
        ]
        decision = plan_pod(
            self.machine, self.holdings, request, self.settings, spare_devices=spare
        )
        if not (decision.admitted and draft.grants):
            return decision
        placed = {each.name: each for each in decision.containers}
        for name, first in draft.sharers.items():
            if not placed[name].cpus:
                reasons = (f"shares the claim of container {first}",)
                placed[name] = replace(placed[first], name=name, memory=(), reasons=reasons)
        asked = pod.spec.resources.requested if pod.spec.resources else {}
        for container in pod.all_containers:
            claimed = sum(grant.cpus for grant in draft.grants.get(container.name, ()))
            if parse_quantity((container.resources.requested | asked).get(CPU, 0)) < claimed:
                draft.notes[
                    f"container {container.name} claims {claimed} CPUs but requests fewer, "
                    "so the scheduler would count them as free; request as many"
                ] = None
        return replace(decision, containers=tuple(placed.values()))


def _locality(device: GivenDevice) -> DeviceLocality:
    nodes = () if device.numa_node is None else (device.numa_node,)
    return DeviceLocality(device.resource, nodes, device.id)


def dry_run(
    found: Survey, manifests: Sequence[Manifest], settings: Settings
) -> Iterator[PlannedPod]:
    """On an empty machine, as in mode all, unless the inventory has mode claims."""
    entries = [entry for entry in found.entries if entry.devices is not None]
    resources = [entry.resource for entry in entries]
    devices = (
        (GivenDevice(entry.resource.name, d.id, d.numa_node), entry.resource.replicas * d.healthy)
        for entry in entries
        for d in entry.devices or ()
    )
    classes = {each.class_name: each.name for each in resources if each.expose == "dra"}
    offers, step = claimable(found.machine, settings), cpu_step(found.machine, settings)
    node = SimulatedNode(
        machine=found.machine,
        settings=settings,
        mode="claims" if found.inventory.placement.mode == "claims" else "all",
        devices=FreeDevices(devices, classes, offers, step),
        extended={
            r.name: r.expose != "dra" for r in resources if r.expose != "dra" or r.extended_resource
        },
    )
    last: PlannedPod | None = None
    for manifest in manifests:
        # Nothing has changed since a replica was refused, so the next is refused too.
        if last and last.manifest.pod is manifest.pod and not last.decision.admitted:
            last = replace(last, manifest=manifest)
        else:
            last = node.place(manifest)
        yield last
