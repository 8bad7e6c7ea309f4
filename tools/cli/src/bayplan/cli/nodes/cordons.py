"""Puts a cordon on a Node, or takes one off. It needs only `get` and `patch` on that Node."""

from pathlib import PurePosixPath

from bayplan.cli.access import Access
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.installation import Installation
from bayplan.cli.nodes.reading import look_at_cluster
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import printable, some, warn
from bayplan.common.errors import CommandError, ConfigError
from bayplan.common.kube.accounts import system_namespace
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Node
from bayplan.common.kube.resources import NODES
from bayplan.common.reports.view import FRESH
from bayplan.hardware.device import device_id_of, short_id
from bayplan.hardware.inventory.cordons import Cordon, cordons_in
from bayplan.hardware.inventory.resource import parse_resource_name
from bayplan.hardware.text import as_text

MAX_REASON_LENGTH = 500


async def add_cordon(
    access: Access, node: str, resource: str, given_id: str, reason: str, *, force: bool
) -> None:
    try:
        parse_resource_name(resource)
    except ValueError as error:
        raise ConfigError(f"RESOURCE: {error}") from None
    if len(reason) > MAX_REASON_LENGTH:
        raise ConfigError(f"--reason: keep it to {MAX_REASON_LENGTH} characters")
    async with _cluster(access) as kube:
        await _cordons_of(kube, node)
        reports = await _reports(kube, access, node)
        id_ = _own_id(reports, resource, given_id)
        devices = [each for each in physical_devices(reports) if each.resource == resource]
        device = next((each for each in devices if each.id == id_), None)
        if not device and not force:
            _refuse_if_certain(reports, resource, given_id)
            warn(
                f"the reports of {node} cannot be read, so the resource and the id are not checked"
            )
        cordon = Cordon(resource, id_, as_text(reason.strip()))
        await kube.patch(NODES, node, {"metadata": {"annotations": cordon.annotation}})
    holders = sorted({f"{pod.namespace}/{pod.name}" for pod in device.holders} if device else ())
    kept = f"; it stays with {some(holders)}" if holders else ""
    print(printable(f"{id_} of {resource} on {node} is cordoned{kept}"))


async def remove_cordon(access: Access, node: str, resource: str, given_id: str) -> None:
    async with _cluster(access) as kube:
        cordons = await _cordons_of(kube, node)
        ids = {each.id for each in cordons.values() if each.resource == resource}
        id_ = short_id(device_id_of(given_id))
        if ids and id_ not in ids:
            id_ = _own_id(await _reports(kube, access, node), resource, given_id)
        keys = [key for key, each in cordons.items() if (each.resource, each.id) == (resource, id_)]
        if keys:
            await kube.patch(NODES, node, {"metadata": {"annotations": dict.fromkeys(keys)}})
            print(printable(f"{id_} of {resource} on {node} is back in service"))
            return
    # As with kubectl, doing it twice is no error.
    others = some(f"{each.resource} {each.id}" for each in sorted(cordons.values()))
    listed = f"; these are: {others}" if others else ""
    warn(f"{given_id} of {resource} is not cordoned on {node}{listed}")


def _cluster(access: Access) -> KubeClient:
    if not (credentials := access.credentials()):
        raise CommandError("no cluster is configured; pass --kubeconfig")
    return KubeClient(credentials)


async def _cordons_of(kube: KubeClient, name: str) -> dict[str, Cordon]:
    if not name or not (node := await kube.find(NODES, name, Node)):
        raise CommandError(f"the cluster has no node named {name!r}")
    return cordons_in(node.metadata.annotations)


async def _reports(kube: KubeClient, access: Access, name: str) -> NodeReports:
    """Empty where they cannot be read, which takes more rights than a cordon does."""
    try:
        look = await look_at_cluster(Installation(kube, await system_namespace(kube)), access, name)
    except (ApiError, CommandError):
        return NodeReports(name, {})
    return next((each for each in look.nodes if each.name == name), NodeReports(name, {}))


def _own_id(reports: NodeReports, resource: str, given: str) -> str:
    """The device's id, also for a replica, a name in a slice, or a path or file name in /dev."""
    devices = [each for each in physical_devices(reports) if each.resource == resource]
    for device in devices:
        if given == device.id or given in device.names:
            return device.id
    named = [
        device.id
        for device in devices
        if PurePosixPath("/dev", device.full_id or device.id).as_posix() == given
        or PurePosixPath(device.full_id or device.id).name == given
    ]
    return named[0] if len(named) == 1 else short_id(device_id_of(given))


def _refuse_if_certain(reports: NodeReports, resource: str, given: str) -> None:
    """A cordon with a typing mistake would leave the device in service."""
    services = [each for each in ("device-plugin", "dra-driver") if each in reports.deployed]
    if not services or any(reports.view(each).freshness != FRESH for each in services):
        return
    devices = physical_devices(reports)
    ids = [device.id for device in devices if device.resource == resource]
    resources = sorted({device.resource for device in devices})
    has = f"it has {some(ids, 10)}" if ids else f"it has devices of {some(resources, 10) or 'none'}"
    raise CommandError(
        f"{reports.name} has no device {given} of {resource}; {has}. "
        "For one that is unplugged, add --force"
    )
