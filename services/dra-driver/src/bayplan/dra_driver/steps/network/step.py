"""The step that decides how a claimed interface will look in its pod."""

import asyncio
import importlib
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from ipaddress import ip_interface, ip_network
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.kube.events import EventRecorder
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra_driver.offer import Offer
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.state.records import Additions, Grant
from bayplan.dra_driver.steps.network.attachments import Attachment, Attachments, tag_of
from bayplan.dra_driver.steps.network.links import Link, address_message, address_text, for_a_pod
from bayplan.dra_driver.steps.network.sandboxes import Sandboxes
from bayplan.dra_driver.steps.step import Step, Target
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.network import Network
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.sources import loans
from bayplan.node.pods import NodePods

MAX_ADDRESSES = 16
"""A claim's status holds no more."""
LOOK_SECONDS = 2.0
"""The host hears nothing of an interface that is in a pod."""
_NET_ADMIN, _SYS_ADMIN = 12, 21
_IPV6_MTU = 1280
_NEEDS_COMPONENT_BACK = "the interface stays in its pod until the network component is on again"


class Parameters(msgspec.Struct, frozen=True):
    """What a claim may choose."""

    addresses: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_ADDRESSES)] | str | None = (
        None
    )
    """Without it, the host's."""


class MoveInterface(Step):
    """Gives a pod the interface of each device whose resource has `network`."""

    name = "network"
    keeps_own_record = True

    def __init__(
        self, settings: Settings, pods: NodePods, events: EventRecorder, changed: Callable[[], None]
    ) -> None:
        """`changed` is called when `obstacle` has a new answer."""
        self._settings = settings
        self._changed = changed
        self._socket = settings.sysroot / "run/nri/nri.sock"
        self._attachments = _attachments(settings)
        self._sandboxes = Sandboxes(self._socket, self._attachments, pods, events)
        self._needed = Latest(bool(self._attachments.all()))
        self._has_rights = _has_capabilities(_NET_ADMIN, _SYS_ADMIN)
        self._has_nri = self._socket.exists()
        self.lacking = Latest(frozenset[str]())
        """The tags of the interfaces that their pods were refused, or have lost."""
        self._chosen: dict[str, tuple[Ref, Collection[str]]] = {}
        """By tag: the claim, and the addresses that it chose."""
        self._planned: dict[str, tuple[str, str]] = {}
        """By tag: the pod's UID and the interface's name in it."""
        self._read_in_plan: dict[str, tuple[Link, str]] = {}
        """By tag: what `apply` would otherwise ask the kernel again, while the pod waits."""

    async def run(self) -> None:
        """Joins the runtime, once an inventory or an earlier instance has given a reason to."""
        await self._needed.until(bool)
        await in_own_thread(partial(importlib.import_module, "pyroute2"))
        async with Supervisor() as tasks:
            tasks.start("network-nri", self._sandboxes.run)
            await self._sandboxes.connected.until(bool)
            self._has_nri = True
            self._changed()
            while True:
                self.lacking.set(await in_own_thread(self._attachments.look))
                await asyncio.sleep(LOOK_SECONDS)

    async def report_refusals(self, reporter: Reporter) -> None:
        async for refusals in self._sandboxes.refusals.watch():
            items = (
                attention("interface-not-moved", reason, pod=PodRef(**msgspec.structs.asdict(pod)))
                for pod, reason in refusals.items()
            )
            reporter.set_attention("network", items)

    def applies(self, resource: Resource) -> bool:
        if resource.network and self._has_rights:
            self._needed.set(True)
        return bool(resource.network)

    def obstacle(self, resource: Resource, device: Device) -> str:
        if not self._has_rights:
            return "moving an interface needs the network component (network=true in the chart)"
        if not self._has_nri:
            return "moving an interface needs NRI; turn it on in the container runtime"
        return ""

    def parameters(self, resource: Resource) -> type:
        return Parameters

    async def plan(self, target: Target) -> Any:
        """Gives the interface as the pod will have it, so that a reboot changes nothing of that."""
        tag, network = tag_of(target.grant), target.offered.resource.network or Network()
        if (known := self._attachments.get(tag)) and known.claim == target.claim:
            return msgspec.to_builtins(known.pod)
        # Before the first wait, so that a pod's interfaces are numbered in its claims' order.
        name = self._free_name(tag, network, target.pod.node_uid if target.pod else "")
        host, _ = self._read_in_plan[tag] = await self._read_host(target)
        addresses, routes = for_a_pod(host)
        if (chosen := getattr(target.parameters, "addresses", None)) is not None:
            listed = [chosen] if isinstance(chosen, str) else chosen
            # The API server refuses a status that has an address twice.
            distinct = dict.fromkeys(_allowed(each, network) for each in listed)
            self._reserve(tag, target.claim, distinct)
            addresses, routes = tuple(map(address_message, distinct)), ()
        if 0 < network.mtu < _IPV6_MTU and any(":" in address_text(each) for each in addresses):
            raise RefusedError(f"its IPv6 address needs an mtu of {_IPV6_MTU}, not {network.mtu}")
        planned = Link(
            name=name,
            index=host.index,
            mtu=network.mtu or host.mtu,
            up=True,
            bitrate=network.bitrate,
            addresses=addresses,
            routes=routes,
        )
        return msgspec.to_builtins(planned)

    async def apply(self, target: Target, saved: Any) -> Additions:
        tag, device = tag_of(target.grant), target.offered.device
        attachment, read = self._attachments.get(tag), self._read_in_plan.pop(tag, None)
        if not attachment or attachment.claim != target.claim:
            await self._remove(tag)
            host, parent = read or await self._read_host(target)
            # Not from the catalog, which may not have seen it come back from its last pod.
            rdma = Host(self._settings.sysroot).names(f"{parent}/infiniband") if parent else []
            attachment = Attachment(
                tag=tag,
                claim=target.claim,
                resource=target.grant.resource,
                device=device,
                pod_uid=target.pod.node_uid if target.pod else "",
                host=host,
                pod=msgspec.convert(saved, Link),
                parent=parent,
                rdma="".join(rdma[:1]),
            )
            await in_own_thread(partial(self._file, attachment))
        # A sandbox that began before this would wait for kubelet's next try, ten seconds later.
        try:
            async with asyncio.timeout(self._settings.hook_timeout / 2):
                await self._sandboxes.connected.until(bool)
        except TimeoutError:
            raise RefusedError(f"the container runtime does not answer at {self._socket}") from None
        data = {
            "interfaceName": attachment.pod.name,
            "hardwareAddress": attachment.host.mac,
            "ips": [address_text(each) for each in attachment.pod.addresses[:MAX_ADDRESSES]],
        }
        return Additions(
            env={"BAYPLAN_INTERFACES": attachment.pod.name},
            edits=self._attachments.container_edits(attachment),
            status={"networkData": {key: value for key, value in data.items() if value}},
        )

    async def undo(self, grant: Grant, saved: Any, offer: Offer) -> None:
        for each in (self._planned, self._chosen, self._read_in_plan):
            each.pop(tag_of(grant), None)
        await self._remove(tag_of(grant))
        state_dir = self._settings.state_dir
        if grant.physical_id in await in_own_thread(partial(_out_of_reach, self._settings)):
            raise RefusedError(_NEEDS_COMPONENT_BACK)
        await in_own_thread(partial(loans.returned, state_dir, grant.resource, grant.physical_id))

    def _file(self, attachment: Attachment) -> None:
        _folder(self._settings).mkdir(parents=True, exist_ok=True)  # See `_out_of_reach`.
        loans.lend(self._settings.state_dir, attachment.resource, attachment.device)
        self._attachments.add(attachment)

    async def _remove(self, tag: str) -> None:
        if self._attachments.get(tag):
            await in_own_thread(partial(self._attachments.remove, tag))

    def _free_name(self, tag: str, network: Network, pod_uid: str) -> str:
        given = {each.tag: (each.pod_uid, each.pod.name) for each in self._attachments.all()}
        others = (given | self._planned).items()
        taken = {name for other, (uid, name) in others if other != tag and uid == pod_uid}
        self._planned[tag] = pod_uid, (name := next(_names_from(network.interface, taken)))
        return name

    def _reserve(self, tag: str, claim: Ref, addresses: Collection[str]) -> None:
        for other, (its_claim, taken) in self._chosen.items():
            if other != tag and its_claim == claim and (twice := set(taken) & set(addresses)):
                raise RefusedError(
                    f"{min(twice)} would be on two interfaces; ask for each in a request of its "
                    "own, and name that in the `requests` of its config"
                )
        self._chosen[tag] = claim, addresses

    async def _read_host(self, target: Target) -> tuple[Link, str]:
        device = target.offered.device
        # The catalog may not have seen the interface come back from its last pod yet.
        folder = f"/sys/bus/pci/devices/{device.attributes.get('pciBusID')}/net"
        ports, named = (
            Host(self._settings.sysroot).names(folder),
            device.attributes.get("interface"),
        )
        if not (name := ports[0] if len(ports) == 1 else named):
            raise RefusedError("it has no network interface on the host")
        return await in_own_thread(partial(self._attachments.read_host, str(name)))


def recall_loans(settings: Settings) -> None:
    """Tells the sources which interfaces are in pods, in case their record was lost. Blocks."""
    for each in _attachments(settings).all():
        with suppress(OSError):
            if each.device.id not in loans.lent(settings.state_dir, each.resource):
                loans.lend(settings.state_dir, each.resource, each.device)


def give_all_back(settings: Settings) -> list[str]:
    """For --cleanup. Gives what had to stay, with the reasons. Blocks."""
    attachments = _attachments(settings)
    problems = [f"{name}: {_NEEDS_COMPONENT_BACK}" for name in _out_of_reach(settings)]
    for each in attachments.all():
        try:
            attachments.remove(each.tag)
            loans.returned(settings.state_dir, each.resource, each.device.id)
        except (RefusedError, OSError) as error:
            problems.append(f"cannot give {each.host.name} back: {describe(error)}")
    return problems


def _out_of_reach(settings: Settings) -> list[str]:
    """The ids of the lent interfaces, if the component that mounts their attachments is off."""
    return [] if _folder(settings).is_dir() else [e.id for e in loans.all_lent(settings.state_dir)]


def _folder(settings: Settings) -> Path:
    return settings.run_dir / "network"


def _attachments(settings: Settings) -> Attachments:
    folder = _folder(settings) / settings.driver_name
    return Attachments(folder, settings.sysroot, settings.state_dir)


def _has_capabilities(*numbers: int) -> bool:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(found) and all(int(found[1], 16) >> number & 1 for number in numbers if found)


def _names_from(first: str, taken: Collection[str]) -> Iterator[str]:
    """net1, net2, net3; or data, data1, data2."""
    stem = first.rstrip("0123456789")
    later = (f"{stem}{number}" for number in count(int(first[len(stem) :] or 0) + 1))
    return (name for name in chain([first], later) if name not in taken)


def _allowed(text: str, network: Network) -> str:
    try:
        address = ip_interface(text if "/" in text and "%" not in text else "")
    except ValueError:
        raise RefusedError(f"{text[:80]!r} must be an address like 192.0.2.5/24") from None
    if not any(address.ip in ip_network(each) for each in network.allowed_addresses):
        allowed = ", ".join(network.allowed_addresses) or "none"
        raise RefusedError(f"{address.ip} is outside the inventory's allowedAddresses: {allowed}")
    return str(address)
