"""The API objects that the informer watches, cut down to what it may hold."""

import re
from dataclasses import dataclass

from msgspec import field

from bayplan.common.kube.objects import Fields, KubeObject, Node, Pod, shareable_annotations
from bayplan.common.kube.resources import Resource

QOS_LABEL = "koordinator.sh/qosClass"
VOLUME_CLAIMS = Resource("", "v1", "persistentvolumeclaims")
NODE_SLOS = Resource("slo.koordinator.sh", "v1alpha1", "nodeslos")
NODE_METRICS = Resource("slo.koordinator.sh", "v1alpha1", "nodemetrics")
DEVICES = Resource("scheduling.koordinator.sh", "v1alpha1", "devices")
TOPOLOGIES = Resource("topology.node.k8s.io", "v1alpha2", "noderesourcetopologies")


def _drop_private_annotations(annotations: dict[str, str]) -> None:
    for name in annotations.keys() - shareable_annotations(annotations).keys():
        del annotations[name]


class SafePod(Pod, frozen=True):
    """A Pod without the annotations that could hold secrets."""

    def __post_init__(self) -> None:
        _drop_private_annotations(self.metadata.annotations)


class SafeNode(Node, frozen=True):
    """A Node without the annotations that could hold secrets."""

    def __post_init__(self) -> None:
        _drop_private_annotations(self.metadata.annotations)


class BareObject(KubeObject, frozen=True):
    """An object without its annotations, which can be large, for a kind that is watched whole."""

    def __post_init__(self) -> None:
        self.metadata.annotations.clear()


class _VolumeClaimSpec(Fields, frozen=True):
    volume_name: str = ""


class VolumeClaim(BareObject, frozen=True):
    """A PersistentVolumeClaim, of which only the name of its volume is decoded."""

    spec: _VolumeClaimSpec = field(default_factory=_VolumeClaimSpec)


class Policy(BareObject, frozen=True):
    """A NodeSLO or a NodeMetric. The status is never decoded."""

    spec: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PodMeta:
    """One of the node's pods, with where its cgroups are."""

    pod: Pod
    uid: str
    """As kubelet, the runtime and cgroups know the pod. A static pod's mirror has another."""
    cgroup_dir: str
    """Relative to kubelet's cgroup root. Empty until the cgroup driver is known."""


def uid_on_node(pod: Pod) -> str:
    """A mirror pod's UID comes from an annotation, which must not be able to spell a path."""
    return pod.node_uid if re.fullmatch("[0-9a-f-]{1,64}", pod.node_uid) else pod.metadata.uid
