"""Which pods and containers on this node use which claims. No I/O."""

from collections.abc import Iterator

from msgspec import field

from bayplan.common.kube.objects import ClaimUse, Fields, PodClaim, PodObject
from bayplan.dra_driver.claims import Ref


class _Resources(Fields, frozen=True):
    claims: tuple[ClaimUse, ...] = ()


class _Container(Fields, frozen=True):
    resources: _Resources = field(default_factory=_Resources)


class _PodClaim(PodClaim, frozen=True):
    source: dict[str, str] = field(default_factory=dict)
    """Where Kubernetes 1.30 keeps the claim's name."""


class _Spec(Fields, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_PodClaim, ...] = ()


class _ContainerStatus(Fields, frozen=True):
    container_id: str = field(default="", name="containerID")


class _Status(Fields, frozen=True):
    phase: str = ""
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class ClaimingPod(PodObject, frozen=True):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def ref(self) -> Ref:
        return Ref(self.metadata.namespace, self.metadata.name, self.metadata.uid)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def started(self) -> bool:
        """A container exists only once all of the pod's claims are prepared."""
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        return any(status.container_id for status in statuses)

    @property
    def claim_names(self) -> dict[str, str]:
        """Each ResourceClaim's name, by the name that the pod's containers know it by."""
        generated = {c.name: c.resource_claim_name for c in self.status.resource_claim_statuses}
        names = {
            c.name: c.resource_claim_name
            or c.source.get("resourceClaimName")
            or generated.get(c.name)
            for c in self.spec.resource_claims
        }
        return {own: name for own, name in names.items() if name}

    def uses(self) -> Iterator[set[tuple[str, str]]]:
        """For each container, its (claim, request) pairs. An empty request means all of them."""
        names = self.claim_names
        for container in (*self.spec.init_containers, *self.spec.containers):
            yield {(names.get(use.name, ""), use.request) for use in container.resources.claims}
