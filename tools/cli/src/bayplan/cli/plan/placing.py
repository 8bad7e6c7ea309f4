"""Places pods one after another, on an empty machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bayplan.cli.workloads.manifests import Manifest
from bayplan.placement import Decision
from bayplan.scheduling import NewPod
from bayplan.scheduling.admission import GivenDevice, Outcome, SimulatedNode


@dataclass(frozen=True)
class PlannedPod:
    """What one pod gets."""

    manifest: Manifest
    decision: Decision
    devices: Mapping[str, Sequence[GivenDevice]] = field(default_factory=dict)
    """By container."""
    unknown: Sequence[str] = ()
    """The resources, DeviceClasses and claims that the plan had to leave out."""
    node: str = ""
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    """On a cluster: by node, with the earlier pods of the plan in place."""
    undecided: bool = False
    """It is not admitted only because something could not be checked."""

    @property
    def refused(self) -> bool:
        return not (self.decision.admitted or self.undecided)


def on_machine(machine: SimulatedNode, manifests: Sequence[Manifest]) -> Iterator[PlannedPod]:
    last: PlannedPod | None = None
    for manifest in manifests:
        # Nothing has changed since a replica was refused, so the next is refused too.
        if not (last and last.manifest.pod is manifest.pod and not last.decision.admitted):
            new, unknown = _known_part(manifest.new_pod, machine)
            outcome = machine.place(new, keep=True)
            decision = replace(outcome.decision, flags=(*outcome.decision.flags, *unknown.values()))
            undecided = outcome.fits is None and not decision.admitted
            last = PlannedPod(manifest, decision, outcome.devices, [*unknown], undecided=undecided)
        yield replace(last, manifest=manifest)


def _known_part(new: NewPod, machine: SimulatedNode) -> tuple[NewPod, dict[str, str]]:
    """The pod without what the files say nothing of, and a note for each such name."""
    scheduler, node = machine.scheduler, machine.node
    names = [
        name
        for name in new.requests
        if "/" in name and name not in node.allocatable and not scheduler.class_for(name, node)
    ]
    unknown, claims, classes = {}, {}, scheduler.snapshot.classes.keys()
    for entry in new.pod.spec.resource_claims:
        if claim := new.claims[entry.name]:
            wanted = {each.device_class_name for each in claim.choices}
            names += [f"DeviceClass {name}" for name in sorted(wanted - classes)]
            claims[entry.name] = claim.limited_to(classes)
        else:
            name = entry.resource_claim_name or entry.resource_claim_template_name
            unknown[name] = f"{name} is not in the files, so its devices are left out"
    unknown |= {name: f"no inventory says where {name} is, so it is left out" for name in names}
    return NewPod(new.pod, claims), unknown
