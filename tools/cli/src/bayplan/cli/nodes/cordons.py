"""Puts a cordon on a Node, or takes one off. It needs only `get` and `patch` on that Node."""

from collections.abc import Collection
from dataclasses import dataclass

from bayplan.cli.access import Access
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.figures import PhysicalDevice, physical_devices
from bayplan.cli.nodes.installation import Installation
from bayplan.cli.nodes.naming import device_named, own_id
from bayplan.cli.nodes.reading import look_at_cluster
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import say, some, warn
from bayplan.common.errors import CommandError, ConfigError, bad_input
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES
from bayplan.common.reports.view import FRESH
from bayplan.hardware.inventory.cordons import Cordon, cordons_in
from bayplan.hardware.inventory.resource import parse_resource_name
from bayplan.hardware.text import as_text

MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class NamedDevice:
    """A device as the command line names it. The resource may be left out."""

    node: str
    resource: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {self.resource}" if self.resource else self.name

    def device_in(
        self, devices: Collection[PhysicalDevice], *, by_prefix: bool = True
    ) -> PhysicalDevice | None:
        return device_named(self._among(devices), self.name, by_prefix=by_prefix)

    def absence_from(self, reports: NodeReports) -> CommandError:
        """For a node that lacks it. A cordon with a typing mistake would leave it in service."""
        devices = physical_devices(reports)
        names = [device.label for device in self._among(devices)]
        resources = sorted({device.resource for device in devices})
        has = some(names, 10) or f"devices of {some(resources, 10) or 'none'}"
        return CommandError(
            f"{reports.name} has no device {self}; it has {has}. "
            "For one that is unplugged, give `cordon --force` its resource and its whole id"
        )

    def _among(self, devices: Collection[PhysicalDevice]) -> list[PhysicalDevice]:
        """Those that it may mean. Raises CommandError for a share's or a group's resource."""
        named = [each for each in devices if self.resource in ("", each.resource)]
        if self.resource and (parts := {name for each in named for name, _ in each.parts}):
            others = " or ".join(sorted(parts))
            raise CommandError(f"{self.resource} has no devices of its own; name one of {others}")
        return [each for each in named if not each.parts]


def target_of(node: str, first: str, second: str | None) -> NamedDevice:
    """From the arguments NODE [RESOURCE] DEVICE."""
    if second is None:
        return NamedDevice(node, "", first)
    with bad_input("RESOURCE"):
        parse_resource_name(first)
    return NamedDevice(node, first, second)


async def add_cordon(access: Access, target: NamedDevice, reason: str, *, force: bool) -> None:
    async with access.client() as kube:
        await cordons_of(kube, target.node)
        reports = await reports_of(kube, access, target.node)
        if not (device := target.device_in(physical_devices(reports), by_prefix=not force)):
            if not (force and target.resource):
                if lists_its_devices(reports):
                    raise target.absence_from(reports)
                unread = f"the reports of {target.node} cannot be read"
                if not target.resource:
                    raise CommandError(f"{unread}, so give the resource and the whole id")
                warn(f"{unread}, so the resource and the id are not checked")
            device = _unlisted(target.resource, target.name)
        await put_cordon(kube, target.node, device, reason)
    holders = sorted(set(map(pod_name, device.holders)))
    kept = f"; it stays with {some(holders)}" if holders else ""
    say(f"{device} on {target.node} is cordoned{kept}")


async def put_cordon(kube: KubeClient, node: str, device: PhysicalDevice, reason: str) -> None:
    if len(reason) > MAX_REASON_LENGTH:
        raise ConfigError(f"--reason: keep it to {MAX_REASON_LENGTH} characters")
    cordon = Cordon(device.resource, device.id, as_text(reason.strip()))
    await kube.patch(NODES, node, {"metadata": {"annotations": cordon.annotation}})


async def remove_cordon(access: Access, target: NamedDevice) -> None:
    async with access.client() as kube:
        cordons = await cordons_of(kube, target.node)
        # A cordon outlasts its device, so the reports may lack it.
        known = {(each.resource, each.id): _unlisted(each.resource, each.id) for each in cordons}
        device = target.device_in(known.values(), by_prefix=False)
        if cordons and not device:
            present = physical_devices(await reports_of(kube, access, target.node))
            device = target.device_in((known | {each.key: each for each in present}).values())
        named = device and device.key
        if keys := [key for each, key in cordons.items() if (each.resource, each.id) == named]:
            await kube.patch(NODES, target.node, {"metadata": {"annotations": dict.fromkeys(keys)}})
            say(f"{device} on {target.node} is back in service")
            return
    # As with kubectl, doing it twice is no error.
    others = some(f"{each.resource} {each.id}" for each in sorted(cordons))
    listed = f"; these are: {others}" if others else ""
    warn(f"{target} is not cordoned on {target.node}{listed}")


async def cordons_of(kube: KubeClient, name: str) -> dict[Cordon, str]:
    """Each with its annotation's key."""
    if not name or not (node := await kube.find(NODES, name, Node)):
        raise CommandError(f"the cluster has no node named {name!r}")
    return {cordon: key for key, cordon in cordons_in(node.metadata.annotations).items()}


async def reports_of(kube: KubeClient, access: Access, name: str) -> NodeReports:
    """Empty where they cannot be read, which takes more rights than a cordon does."""
    try:
        look = await look_at_cluster(await Installation.find(kube), access, name)
    except (ApiError, CommandError):
        return NodeReports(name, {})
    return next((each for each in look.nodes if each.name == name), NodeReports(name, {}))


def lists_its_devices(reports: NodeReports) -> bool:
    services = [each for each in ("device-plugin", "dra-driver") if each in reports.deployed]
    return bool(services) and all(reports.view(each).freshness == FRESH for each in services)


def _unlisted(resource: str, name: str) -> PhysicalDevice:
    id_ = own_id(name)
    return PhysicalDevice(resource=resource, id=id_, full_id="" if name.startswith(id_) else name)
