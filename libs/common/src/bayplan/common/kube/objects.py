"""The fields of core objects that bayplan reads. Env values and commands are never decoded."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field

from bayplan.common.quantity import parse_quantity

Quantity = str | int | float
"""The API server sends text; people's manifests also hold numbers."""

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
METADATA_BUDGET = 6 << 10
"""Pod authors are not trusted, and 256 pods must fit the 4 MiB that gRPC clients accept."""
_ENTRY_FRAMING = 10
_SHAREABLE_ANNOTATIONS = (
    "bayplan.dev/",
    "katalyst.kubewharf.io/",
    "koordinator.sh/",
    "kubelet.koordinator.sh/",
    "node.koordinator.sh/",
    "scheduling.koordinator.sh/",
    "kubernetes.io/config.",
    "kubernetes.io/main-container-name",
)


def shareable_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Those that may leave the process. Others can hold secrets, as last-applied does."""
    return {k: v for k, v in annotations.items() if k.startswith(_SHAREABLE_ANNOTATIONS)}


def within_budget(entries: Mapping[str, str]) -> dict[str, str]:
    """A pod's labels or annotations, less the largest if they are too much to pass on."""
    sizes = {k: len(k) + len(v.encode()) + _ENTRY_FRAMING for k, v in entries.items()}
    kept, left = {}, METADATA_BUDGET
    for key in sorted(sizes, key=lambda key: (sizes[key], key)):
        if (left := left - sizes[key]) >= 0:
            kept[key] = entries[key]
    return kept


class Fields(Struct, rename="camel", kw_only=True, frozen=True, omit_defaults=True, gc=False):
    """A part of an API object. Fields that a subclass doesn't name are skipped in decoding."""


class Key(NamedTuple):
    """Names an object among those of its kind. A cluster-wide one has no namespace."""

    namespace: str
    name: str


class OwnerReference(Fields, frozen=True):
    """Names an object that owns this one. At most one of them is its controller."""

    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    api_version: str = ""


class Metadata(Fields, frozen=True):
    """The `metadata` of any API object."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    owner_references: tuple[OwnerReference, ...] = ()


class KubeObject(Fields, frozen=True):
    """Any API object, of which only the metadata is decoded. Subclasses add fields."""

    metadata: Metadata = field(default_factory=Metadata)

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def controller(self) -> OwnerReference | None:
        """The owner that manages it, and would replace it."""
        return next((each for each in self.metadata.owner_references if each.controller), None)


class AnyObject(KubeObject, frozen=True):
    """For a custom resource whose content is handled as plain data."""

    spec: dict[str, Any] = field(default_factory=dict)
    status: dict[str, Any] = field(default_factory=dict)


class ConfigMap(KubeObject, frozen=True):
    """A ConfigMap's text entries."""

    data: dict[str, str] = field(default_factory=dict)


class Condition(Fields, frozen=True):
    """One entry of a pod's or a node's `status.conditions`."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class ClaimUse(Fields, frozen=True):
    """A container's use of one of its pod's claims: whole, or one request of it."""

    name: str
    request: str = ""


class Resources(Fields, frozen=True):
    """The `resources` of a container, or of a pod as a whole."""

    requests: dict[str, Quantity] = field(default_factory=dict)
    limits: dict[str, Quantity] = field(default_factory=dict)
    claims: tuple[ClaimUse, ...] = ()

    @property
    def requested(self) -> dict[str, Quantity]:
        """A limit with no request is also the request, as the API server would fill it in."""
        return self.limits | self.requests


class Container(Fields, frozen=True):
    """A container's name and resources. An init container that always restarts is a sidecar."""

    name: str
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""


class PodClaim(Fields, frozen=True):
    """One entry of a pod's `resourceClaims`: a claim, or a template to make one from."""

    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""
    source: dict[str, str] = field(default_factory=dict)
    """Where Kubernetes 1.30 keeps the two fields above."""


class RequestMapping(Fields, frozen=True):
    """Says which request of the scheduler's claim serves a container's extended resource."""

    container_name: str
    resource_name: str
    request_name: str


class ExtendedResourceClaimStatus(Fields, frozen=True):
    """The claim that the scheduler made for a pod whose extended resources are served by DRA."""

    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class PodSpec(Fields, frozen=True):
    """A pod's node, containers and claims."""

    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    ephemeral_containers: tuple[Container, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    resources: Resources | None = None
    priority: int | None = None
    restart_policy: str = "Always"
    overhead: dict[str, Quantity] = field(default_factory=dict)


class ContainerState(Fields, frozen=True):
    """The details of a container's waiting, running or having terminated."""

    reason: str = ""
    message: str = ""
    started_at: str | None = None


class ContainerStatus(Fields, frozen=True):
    """What kubelet last said of one container."""

    name: str
    container_id: str = field(default="", name="containerID")
    state: dict[str, ContainerState] = field(default_factory=dict)
    """One key: "waiting", "running" or "terminated"."""
    restart_count: int = 0


class PodStatus(Fields, frozen=True):
    """What kubelet and the control plane last said of a pod."""

    phase: str = ""
    reason: str = ""
    message: str = ""
    qos_class: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaimStatus | None = None
    start_time: str | None = None

    @property
    def all_container_statuses(self) -> tuple[ContainerStatus, ...]:
        """The init containers' come first."""
        return (*self.init_container_statuses, *self.container_statuses)

    @property
    def container_names(self) -> dict[str, str]:
        """By the runtime's id, without its `containerd://` or `cri-o://`."""
        return {c.container_id.rpartition("/")[2]: c.name for c in self.all_container_statuses}


class PodObject(KubeObject, frozen=True):
    """A pod, whichever of its fields are decoded."""

    @property
    def node_uid(self) -> str:
        """The UID that kubelet, the runtime and cgroups use. A static pod's mirror has another."""
        return self.metadata.annotations.get(MIRROR_ANNOTATION) or self.metadata.uid

    @property
    def is_mirror(self) -> bool:
        """Whether it says that it stands for a static pod. Kubelet never runs such an object."""
        return MIRROR_ANNOTATION in self.metadata.annotations


class Pod(PodObject, frozen=True):
    """A pod's requests, claims and state, without its commands or variables."""

    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def started(self) -> bool:
        """Whether a container has been made, which happens only once every claim is prepared."""
        statuses = self.status.all_container_statuses
        return any(status.container_id for status in statuses)

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """In the order in which they start. Ephemeral containers hold nothing and are left out."""
        return (*self.spec.init_containers, *self.spec.containers)

    @property
    def lasting_containers(self) -> tuple[Container, ...]:
        """Its sidecars and app containers: all but the init containers that run once."""
        return tuple(each for each in self.all_containers if not self.ends_early(each))

    def ends_early(self, container: Container) -> bool:
        """Whether it is an init container that ends before the next starts, unlike a sidecar."""
        return container.restart_policy != "Always" and container in self.spec.init_containers

    @property
    def qos_class(self) -> str:
        """Guaranteed, Burstable or BestEffort; worked out where the status doesn't say."""
        if self.status.qos_class:
            return self.status.qos_class
        amounts = list(self._cpu_and_memory())
        if not any(request or limit for request, limit in amounts):
            return "BestEffort"
        return (
            "Guaranteed" if all(0 < request == limit for request, limit in amounts) else "Burstable"
        )

    def _cpu_and_memory(self) -> Iterator[tuple[Any, Any]]:
        whole_pod = self.spec.resources
        for each in [whole_pod] if whole_pod else [c.resources for c in self.all_containers]:
            for name in ("cpu", "memory"):
                request, limit = each.requested.get(name, 0), each.limits.get(name, 0)
                yield parse_quantity(request), parse_quantity(limit)


class NodeAddress(Fields, frozen=True):
    """One entry of a Node's `status.addresses`."""

    type: str
    address: str


class NodeStatus(Fields, frozen=True):
    """What kubelet last said of its node."""

    addresses: tuple[NodeAddress, ...] = ()
    capacity: dict[str, Quantity] = field(default_factory=dict)
    allocatable: dict[str, Quantity] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    daemon_endpoints: dict[str, dict[str, int]] = field(default_factory=dict)
    node_info: dict[str, Any] = field(default_factory=dict)


class Node(KubeObject, frozen=True):
    """A Node's labels, addresses, resources and conditions."""

    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def is_ready(self) -> bool:
        return any((each.type, each.status) == ("Ready", "True") for each in self.status.conditions)

    @property
    def owner_reference(self) -> dict[str, Any]:
        """For an object that should be deleted with the node."""
        name, uid = self.metadata.name, self.metadata.uid
        return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid, "controller": True}
