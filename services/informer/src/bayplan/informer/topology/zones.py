"""The NodeResourceTopology, in the form that the topology-aware scheduler plugin reads."""

from collections.abc import Iterable, Mapping, Sequence

import xxhash

from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Key, Node
from bayplan.common.reports.view import ReportView
from bayplan.informer.objects import TOPOLOGIES, PodMeta
from bayplan.informer.topology import koordinator
from bayplan.informer.topology.node_resources import NodeResources, read_node_resources
from bayplan.informer.topology.ownership import (
    cpu_figures,
    is_as_written,
    merge_metadata,
    noted,
    overwrite_note,
    written_before,
)

FINGERPRINT_ANNOTATION = "topology.node.k8s.io/fingerprint"
MAX_RESOURCES = 64
_POLICY_NAMES = {
    "single-numa-node": "SingleNUMANode",
    "restricted": "Restricted",
    "best-effort": "BestEffort",
}
_ATTRIBUTES = (
    "topologyManagerPolicy",
    "topologyManagerScope",
    "nodeTopologyPodsFingerprint",
    "nodeTopologyPodsFingerprintMethod",
)
_MAX_NODES_ATTRIBUTE = "topologyManagerMaxNUMANodes"
_SCHEDULER_DEFAULT_MAX_NODES = 8
# The scheduler plugin skips zones above this id, and indexes past the end of an array on it.
_FATAL_ZONE = 64
_INCOMPLETE = Key("", "")
"""No pod has this name, so a fingerprint that includes it matches nobody's."""


def fingerprint(pods: Iterable[Key]) -> str:
    """The scheduler works out the same value, to tell whether the figures include its pods."""
    hashes = sorted(
        xxhash.xxh64_intdigest(name.encode(), seed=xxhash.xxh64_intdigest(namespace.encode()))
        for namespace, name in pods
    )
    return "pfp0v001" + xxhash.xxh64_hexdigest(b"".join(h.to_bytes(8, "little") for h in hashes))


def describe_topology(
    node: Node,
    pods: Sequence[PodMeta],
    reports: Mapping[str, ReportView],
    kubelet_config: Json | None,
    *,
    huge_pages: bool = True,
) -> Json | None:
    """None until some report describes the machine."""
    if not (resources := read_node_resources(reports)):
        return None
    policy, scope = _policy(resources, kubelet_config or {})
    signature = fingerprint(_counted_pods(resources, pods))
    zones = _zones(resources, huge_pages=huge_pages)
    attributes = dict(zip(_ATTRIBUTES, (policy, scope, signature, "all"), strict=True))
    if len(zones) > _SCHEDULER_DEFAULT_MAX_NODES:
        attributes[_MAX_NODES_ATTRIBUTE] = str(len(zones))
    annotations = koordinator.annotations(resources, node, pods, kubelet_config)
    annotations[FINGERPRINT_ANNOTATION] = signature
    names = (each["name"] for zone in zones for each in zone["resources"])
    annotations |= noted(names, [cpu_figures(zones)])
    known = _POLICY_NAMES.get(policy)
    return {
        "apiVersion": TOPOLOGIES.api_version,
        "kind": "NodeResourceTopology",
        "metadata": {
            "name": node.metadata.name,
            "annotations": annotations,
            "ownerReferences": [node.owner_reference],
        },
        "topologyPolicies": [f"{known}{scope.title()}Level" if known else "None"],
        "attributes": [{"name": name, "value": value} for name, value in attributes.items()],
        "zones": zones,
    }


def merge_topology(current: Json | None, wanted: Json) -> Json:
    """Other writers keep their annotations, attributes, zones, and resources within our zones."""
    current = current or {}
    ours = written_before(current) | written_before(wanted)
    existing = {zone["name"]: zone for zone in current.get("zones", ())}
    zones = []
    for zone in wanted["zones"]:
        before = existing.pop(zone["name"], {})
        theirs = [each for each in before.get("resources", ()) if each["name"] not in ours]
        merged = sorted(zone["resources"] + theirs, key=lambda each: each["name"])
        zones.append(before | zone | {"resources": merged})
    for zone in existing.values():
        if zone["type"] != "Node":
            zones.append(zone)
        elif theirs := [each for each in zone.get("resources", ()) if each["name"] not in ours]:
            zones.append(zone | {"resources": theirs})
    names = {_MAX_NODES_ATTRIBUTE, *(each["name"] for each in wanted["attributes"])}
    foreign = [each for each in current.get("attributes", ()) if each["name"] not in names]
    metadata = merge_metadata(current, wanted, annotations=koordinator.NAMES)
    metadata["annotations"] |= overwrite_note(current)
    return {
        **current,
        **wanted,
        "metadata": metadata,
        "attributes": wanted["attributes"] + foreign,
        "zones": zones,
    }


def withdraw_topology(current: Json, node: Node) -> Json | None:
    """The object without our figures and policy; None if the figures in it are not ours.

    The scheduler then treats the node as one of which it knows nothing.
    """
    figures = cpu_figures(current.get("zones", ()))
    if not (figures and is_as_written(current, figures)):
        return None
    nothing = {
        "metadata": {
            "name": node.metadata.name,
            "annotations": noted((), ()),
            "ownerReferences": [node.owner_reference],
        },
        "topologyPolicies": ["None"],
        "attributes": [],
        "zones": [],
    }
    merged = merge_topology(current, nothing)
    merged["metadata"]["annotations"].pop(FINGERPRINT_ANNOTATION, None)
    others = [each for each in merged["attributes"] if each["name"] not in _ATTRIBUTES]
    return merged | {"attributes": others}


def _policy(resources: NodeResources, kubelet_config: Json) -> tuple[str, str]:
    """The topology policy and scope: the ORM's if it has one in force, else kubelet's."""
    policy, scope = resources.orm.topology_policy, resources.orm.topology_scope
    if policy == "numeric":  # The scheduler knows only kubelet's policies.
        policy = "restricted"
    if policy not in _POLICY_NAMES or resources.orm.mode == "claims":
        policy = str(kubelet_config.get("topologyManagerPolicy"))
        scope = str(kubelet_config.get("topologyManagerScope"))
    return policy if policy in _POLICY_NAMES else "none", "pod" if scope == "pod" else "container"


def _counted_pods(resources: NodeResources, pods: Sequence[PodMeta]) -> set[Key]:
    """The pods for the fingerprint, which tells the scheduler that the figures include them.

    The scheduler compares it with the running pods, and on a match drops its own reservations. So
    it must match only when the figures are complete, and a pod that never starts must not keep it
    from matching for ever.
    """
    live = {meta.pod.key: meta.pod for meta in pods if not meta.pod.finished}
    counted = set(live)
    if resources.holdings:
        counted = {Key(each.pod.namespace, each.pod.name) for each in resources.holdings.pods}
    decided = {Key(each.pod.namespace, each.pod.name) for each in resources.orm.pods}
    for key, pod in live.items():
        if pod.status.phase == "Running":
            continue
        by_claim = resources.orm.mode == "claims"
        may_be_pinned = pod.spec.resource_claims if by_claim else pod.qos_class == "Guaranteed"
        awaits_orm = resources.orm.mode and may_be_pinned and key not in decided
        if awaits_orm or key not in counted:
            counted.add(_INCOMPLETE)
        counted.discard(key)
    return counted


def _zones(resources: NodeResources, *, huge_pages: bool) -> list[Json]:
    others = {name for name, _ in resources.capacity} - {"cpu", "memory"}
    others = {name for name in others if huge_pages or "/" in name}
    names = sorted(["cpu", "memory", *sorted(others, key=lambda n: ("/" in n, n))[:MAX_RESOURCES]])
    nodes = {node.id: node for node in resources.machine.numa_nodes if node.id != _FATAL_ZONE}
    return [
        {
            "name": f"node-{id_}",
            "type": "Node",
            "costs": [
                {"name": f"node-{other}", "value": distance}
                for other, distance in sorted(nodes[id_].distances.items())
                if other in nodes
            ],
            "resources": [
                {
                    "name": name,
                    "capacity": str(resources.capacity[name, id_]),
                    "allocatable": str(resources.allocatable[name, id_]),
                    "available": str(resources.available[name, id_]),
                }
                for name in names
                if name in ("cpu", "memory") or resources.capacity[name, id_]
            ],
        }
        for id_ in sorted(nodes)
    ]
