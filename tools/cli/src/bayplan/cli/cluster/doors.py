"""Recognises a pod that asks for a resource at the wrong door. No I/O.

A resource reaches pods through one door: the device plugin, which answers `resources.limits`, or
DRA, which answers claims. Where a DeviceClass names the resource, DRA answers limits as well.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.common.quantity import parse_quantity
from bayplan.dra.classes import EXTENDED_RESOURCES_SINCE, IMPLICIT_RESOURCE, zero_removal
from bayplan.dra.snapshot import Snapshot


@dataclass(frozen=True)
class Obstacle:
    """One reason why a pod does not run, with what would remove it."""

    cause: str
    would_fit: str = ""
    holders: frozenset[str] = frozenset()
    """The pods that have what it needs, each as namespace/name."""
    manifest: str = ""
    """What to write instead."""


def limit_at_the_wrong_door(
    resource: str, count: int, dra: Snapshot, nodes: Sequence[NodeReports]
) -> Obstacle | None:
    """For an extended resource that only a claim can reach."""
    if resource.startswith(IMPLICIT_RESOURCE):
        named = dra.classes.get(resource.removeprefix(IMPLICIT_RESOURCE))
        if not named or dra.minor >= EXTENDED_RESOURCES_SINCE:
            return None
        cause = f"Kubernetes 1.{dra.minor} does not serve {resource} by default"
        return Obstacle(cause, "a claim", manifest=claim_to_use(named.name, count))
    offering = [node for node in nodes if any(d.resource == resource for d in node.dra.devices)]
    by_plugin = any(parse_quantity(node.state.allocatable.get(resource, 0)) for node in nodes)
    if not offering or by_plugin:
        return None
    if any(each.extended_resource == resource for each in dra.classes.values()):
        return _leftover_zero(resource, offering) if 0 < dra.minor <= 34 else None
    ours = next((c.name for c in dra.classes.values() if c.resource == resource), "")
    ours = ours or default_class_name(resource)
    for node in offering:
        for item in node.report("dra-driver").attention:
            if f"extendedResourceName of DeviceClass {ours} " in item.message:
                cause = f"no class has the name {resource}, since {item.message}"
                return Obstacle(cause, "a claim", manifest=claim_to_use(ours, count))
    if dra.minor < EXTENDED_RESOURCES_SINCE:
        why = "before Kubernetes 1.36, DRA does not serve extended resources by default"
        other = "`expose: device-plugin`"
    else:
        why = f"DeviceClass {ours} has no extendedResourceName"
        other = "`extendedResource: true`"
    return Obstacle(
        f"it asks for {resource} at the wrong door: the inventory offers it through DRA, and {why}",
        f"a claim; or the same pod, with {other} for that resource in the inventory",
        manifest=claim_to_use(ours, count),
    )


def claim_at_the_wrong_door(
    class_name: str, count: int, dra: Snapshot, nodes: Sequence[NodeReports]
) -> Obstacle | None:
    """For a claim on a resource that only the device plugin offers."""
    found = dra.classes.get(class_name)
    by_dra = {device.resource for node in nodes for device in node.dra.devices}
    for resource in sorted({d.resource for node in nodes for d in node.plugin.devices} - by_dra):
        if resource == found.resource if found else class_name == default_class_name(resource):
            return Obstacle(
                f"it claims {resource} at the wrong door: the inventory offers it through the "
                "device plugin",
                f"`limits: {{{resource}: {count}}}` in place of the claim; or the same pod, with "
                "`expose: dra` for that resource in the inventory",
            )
    return None


def default_class_name(resource: str) -> str:
    domain, _, name = resource.partition("/")
    return f"{name}.{domain}".strip(".")


def claim_to_use(class_name: str, count: int) -> str:
    name = re.sub("[^a-z0-9]+", "-", class_name.partition(".")[0]).strip("-") or "device"
    request = {"name": name, "exactly": {"deviceClassName": class_name, "count": count}}
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    return (
        yaml.safe_dump(template, sort_keys=False)
        + f"# In the pod's spec: resourceClaims: [{{name: {name}, "
        + f"resourceClaimTemplateName: {name}}}]\n"
        + f"# In the container, in place of the limit: resources: {{claims: [{{name: {name}}}]}}\n"
    )


def _leftover_zero(resource: str, offering: Sequence[NodeReports]) -> Obstacle | None:
    """Kubernetes 1.34 sends a pod to the device plugin wherever the Node has the key at all."""
    if not all(resource in node.state.allocatable for node in offering):
        return None
    return Obstacle(
        f"a device plugin has left `{resource}: 0` on {some(node.name for node in offering)}, "
        "which keeps Kubernetes 1.34 from asking DRA for it",
        f"the same pod, after `{zero_removal('NODE', resource)}`, five minutes or more after the "
        "plugin stopped offering it",
    )
