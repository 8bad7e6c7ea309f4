"""Keeps track of where each claimed interface is, and moves it there and back.

An attachment is a folder under /run, which is lost at a reboot just as the changes that it records
are. Its entries are made in this order, so that a killed driver's successor can carry on:

    check/            holds a link to a file that sysfs has only where the interface is
    checked/          holds a plain file of the same name
    pod               a link whose target is the UID of the pod that the interface is for
    attachment.json   what the pod gets, and how the host had the interface
    dev               a link to /dev, once the driver has heard of the pod's sandbox
    sandbox           a link to the runtime's file for the pod's network namespace
    namespace         a mount of that namespace, without which the kernel would destroy a virtual
                      interface if the pod ended while the driver was away
    ready             a link to the folder, once the interface is in the pod and configured

While the driver is away, `node.nri.network_guard` reads these and holds the whole pod back. Should
that be away too, the runtime by itself starts no container of the claim without the interface:

- A container is given the device node dev/null. Until that exists its creation fails, which kubelet
  retries even in a pod that never restarts. But the runtime looks it up only once.
- It is also given ready/check, with /dev/null mounted on the link in that. The runtime follows the
  link into the container's own sysfs, where it can create nothing. So that fails in any other
  network namespace, be it a later sandbox's or another pod's.

The second would also stop a pod that mounts the host's /sys or renames its interface. So when the
driver is there to look for itself, it puts checked/ in the place of check/.
"""

import fcntl
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import structlog
import xxhash
from msgspec import Struct

from bayplan.common import mounts
from bayplan.common.files import write_atomically
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra_driver.state.records import Grant
from bayplan.dra_driver.steps.network import links, rdma
from bayplan.dra_driver.steps.network.links import Link, index_of, inside_of
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources import loans
from bayplan.hardware.sources.interface import INTERFACES, Interface
from bayplan.hardware.sources.uplink import uplinks
from bayplan.node.nri.network_guard import is_ready_in, target_of

log = structlog.get_logger()
IN_CONTAINER = "/dev/.bayplan"
READ_ONLY = ["bind", "ro"]
RETURN_SECONDS = 5.0
"""The kernel empties a namespace that has ended in the background."""
NEGOTIATION_SECONDS = 15.0
"""A move switches a card off and on, and its link then takes a while to come up."""


class Attachment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One claimed interface, from Prepare to Unprepare."""

    tag: str
    claim: Ref
    resource: str
    device: Device
    pod_uid: str = ""
    """The pod that it was prepared for, if that is known. Others may name the claim later."""
    host: Link
    pod: Link
    parent: str = ""
    """The sysfs folder of its hardware, which still finds it after a rebind."""
    rdma: str = ""


def tag_of(grant: Grant) -> str:
    """Names the attachment's folder, and marks its interface."""
    return f"bp-{xxhash.xxh3_64_hexdigest(grant.physical_name.encode())[:12]}"


class Attachments:
    """The node's attachments. The methods block, and exclude other instances of the driver."""

    def __init__(self, folder: Path, sysroot: Path, state_dir: Path | None = None) -> None:
        self._folder = folder
        self._sysroot = sysroot
        self._state_dir = state_dir

    def all(self) -> list[Attachment]:
        return list(filter(None, (self.get(each.name) for each in self._folder.glob("bp-*"))))

    def get(self, tag: str) -> Attachment | None:
        try:
            content = (self._folder / tag / "attachment.json").read_bytes()
        except FileNotFoundError:
            return None
        return msgspec.json.decode(content, type=Attachment)

    def container_edits(self, attachment: Attachment) -> dict[str, list[object]]:
        folder, inside = self._folder / attachment.tag, f"{IN_CONTAINER}/{attachment.tag}"
        sources = {
            f"{inside}-check": f"{folder}/ready/check",
            f"{inside}-check/{_complaint(attachment)}": os.devnull,
        }
        return {
            "deviceNodes": [{"hostPath": f"{folder}/dev/null", "path": inside}],
            "mounts": [
                {"hostPath": source, "containerPath": path, "options": READ_ONLY}
                for path, source in sources.items()
            ],
        }

    def waiver(self, tag: str) -> tuple[str, str]:
        """The path in a container, and the folder to mount there, that turn its check off."""
        return f"{IN_CONTAINER}/{tag}-check", f"{self._folder / tag}/checked"

    def sandbox_of(self, tag: str) -> str:
        """The network namespace that the interface was last given to; empty if none."""
        return target_of(self._folder / tag / "sandbox")

    def holder_of(self, tag: str) -> str:
        """The UID of the pod that the interface was last given to; empty if none."""
        return self.sandbox_of(tag) and target_of(self._folder / tag / "pod")

    def is_ready_in(self, tag: str, sandbox: str) -> bool:
        return is_ready_in(self._folder / tag, sandbox)

    def exists(self, sandbox: str) -> bool:
        return _is_namespace(Host(self._sysroot).path(sandbox))

    def read_host(self, name: str) -> tuple[Link, str]:
        """An interface of the host, and its `parent`. Raises RefusedError."""
        host = Host(self._sysroot)
        if not (index := index_of(name)):
            raise RefusedError(f"the host has no interface {name}")
        link = links.read(index)
        device = f"{INTERFACES}/{link.name}/device"
        return link, host.resolve(device) if host.stat(device) else ""

    def add(self, attachment: Attachment) -> None:
        """Files an attachment whose tag has none."""
        with self._locked():
            folder = self._folder / attachment.tag
            shutil.rmtree(folder, ignore_errors=True)  # What a killed driver had begun.
            (folder / "check").mkdir(parents=True)
            (folder / "checked").mkdir()
            # Hardly anything uses an alias, and that of most interfaces is as empty as /dev/null.
            parent = attachment.parent or "/sys/devices/virtual"
            alias = f"{parent}/net/{attachment.pod.name}/ifalias"
            (folder / "check" / _complaint(attachment)).symlink_to(alias)
            (folder / "checked" / _complaint(attachment)).touch()
            _mark_pod(folder, attachment.pod_uid)
            write_atomically(
                folder / "attachment.json", msgspec.json.encode(attachment), durable=False
            )

    def expect(self, tag: str) -> None:
        """Lets the runtime go on to ask the driver about the claim's containers. Does not block."""
        with suppress(FileExistsError, FileNotFoundError):
            (self._folder / tag / "dev").symlink_to("/dev")

    def attach(self, tag: str, sandbox: str, pod_uid: str = "") -> None:
        """Makes sure that the interface is in this namespace. Raises RefusedError, OSError."""
        folder = self._folder / tag
        with self._locked():
            if not (attachment := self.get(tag)):
                return
            if sandbox and not self.exists(sandbox):
                raise RefusedError(f"the driver cannot see the network namespace {sandbox}")
            # containerd names no namespace for such a pod. CRI-O names the host's.
            if not sandbox or Host(self._sysroot).path(sandbox).samefile(links.OWN_NAMESPACE):
                raise RefusedError("the pod is on the host's network; remove hostNetwork")
            if (current := self.sandbox_of(tag)) != sandbox:
                # Kubelet stops a pod's sandbox before it makes another, so this is another pod's.
                if self.exists(current):
                    raise RefusedError(f"another pod that shares claim {attachment.claim} has it")
                self._give_back(attachment)
                _mark_pod(folder, pod_uid)
                (folder / "sandbox").symlink_to(sandbox)
            pin = self._pin(folder, sandbox)
            with inside_of(pin):
                inside, taken = index_of(tag), index_of(attachment.pod.name)
            if inside and self.is_ready_in(tag, sandbox):
                return
            (folder / "ready").unlink(missing_ok=True)
            if taken not in (None, inside):
                raise RefusedError(f"the pod has an interface {attachment.pod.name} already")
            if not inside:
                self._move_in(attachment, pin)
            with inside_of(pin):
                refused = links.configure(index_of(tag) or 0, attachment.pod)
            (folder / "ready").symlink_to(".")
            names = {"interface": attachment.host.name, "claim": str(attachment.claim)}
            log.info("moved an interface into its pod", **names, routes_left_out=refused)

    def close(self, tag: str, sandbox: str) -> None:
        """Keeps further containers from starting, if the interface is in this stopped sandbox."""
        if self.sandbox_of(tag) == sandbox:
            (self._folder / tag / "ready").unlink(missing_ok=True)

    def look(self) -> frozenset[str]:
        """Tells the sources how each interface fares. Gives the tags of those that pods lack."""
        recorded = {(e.resource, e.id): e.state for e in loans.all_lent(self._state_dir)}
        lacking = set()
        for folder in self._folder.glob("bp-*"):
            # One that vanishes in the middle of this is found to be gone the next time.
            with self._locked(), suppress(OSError):
                if not (each := self.get(folder.name)):
                    continue
                if (state := self._state_of(each)) != recorded.get((each.resource, each.device.id)):
                    loans.lend(self._state_dir, each.resource, each.device, state)
                if (folder / "dev").is_symlink() and not (folder / "ready").is_symlink():
                    lacking.add(each.tag)
        return frozenset(lacking)

    def remove(self, tag: str) -> None:
        """Gives the interface back as it was, and forgets it. Raises OSError."""
        with self._locked():
            if attachment := self.get(tag):
                self._give_back(attachment)
            shutil.rmtree(self._folder / tag, ignore_errors=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Held by the thread that works, which goes on even if its caller runs out of time."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _state_of(self, attachment: Attachment) -> loans.State:
        ready, pin = (self._folder / attachment.tag / name for name in ("ready", "namespace"))
        if _is_namespace(pin):
            with inside_of(pin):
                if index_of(attachment.tag):
                    age = time.time() - ready.lstat().st_mtime if ready.is_symlink() else 0
                    is_down = age > NEGOTIATION_SECONDS and links.lacks_link(attachment.tag)
                    return "no-link" if is_down else "fine"
        if attachment.parent:  # The host's sysfs shows whether a card still has its interface.
            return "fine"
        ready.unlink(missing_ok=True)  # So that the pod gets it, if the host makes it again.
        return "fine" if self._on_host(attachment) else "gone"

    def _pin(self, folder: Path, sandbox: str) -> Path:
        pin = folder / "namespace"
        if not _is_namespace(pin):
            pin.touch()
            mounts.bind(Host(self._sysroot).path(sandbox), pin)
        return pin

    def _use_on_host(self, name: str) -> str:
        host = Host(self._sysroot, state_dir=self._state_dir)
        if name in uplinks(host):
            return f"{name} carries the node's default route"
        card = host.resolve(f"{INTERFACES}/{name}/device")
        for each in uplinks(host):
            if host.resolve(f"{INTERFACES}/{each}/device/physfn") == card:
                return f"{name} has the VF {each}, which carries the node's default route"
        uppers = Interface(host, f"{INTERFACES}/{name}").uppers
        return f"the host's {uppers[0]} depends on {name}" if uppers else ""

    def _on_host(self, attachment: Attachment) -> int | None:
        """A rebind makes a new interface, with no tag. So does making a virtual one again."""
        names = [attachment.host.name]
        if attachment.parent:
            ports = Host(self._sysroot).names(f"{attachment.parent}/net")
            names = ports if len(ports) == 1 else [name for name in names if name in ports]
        return next(filter(None, map(index_of, [attachment.tag, *names])), None)

    def _move_in(self, attachment: Attachment, pin: Path) -> None:
        if not (index := self._on_host(attachment)):
            raise RefusedError(f"{attachment.host.name} is neither on the host nor in the pod")
        if use := self._use_on_host(socket.if_indextoname(index)):
            raise RefusedError(use)
        links.set_tag(index, attachment.tag, present=True)
        with pin.open("rb") as namespace:
            if attachment.rdma:
                rdma.move(attachment.rdma, namespace.fileno())
            links.move(index, namespace.fileno(), attachment.pod.name)

    def _give_back(self, attachment: Attachment) -> None:
        tag, folder = attachment.tag, self._folder / attachment.tag
        if not (sandbox := self.sandbox_of(tag)):
            return
        (folder / "ready").unlink(missing_ok=True)
        if _is_namespace(folder / "namespace") or self.exists(sandbox):
            pin, name = self._pin(folder, sandbox), attachment.host.name
            name = tag.replace("-", "_") if index_of(name) else name
            with open(links.OWN_NAMESPACE, "rb") as home, inside_of(pin):
                if attachment.rdma:
                    rdma.move(attachment.rdma, home.fileno())
                if index := index_of(tag):
                    links.move(index, home.fileno(), name)
            mounts.unmount(pin)
        self._restore(attachment)
        (folder / "sandbox").unlink()

    def _restore(self, attachment: Attachment) -> None:
        name, deadline = attachment.host.name, time.monotonic() + RETURN_SECONDS
        while not (index := self._on_host(attachment)):
            exists = attachment.parent and Host(self._sysroot).stat(attachment.parent)
            if not exists or time.monotonic() > deadline:
                log.warning("an interface is gone, so it was not given back", interface=name)
                return
            time.sleep(0.05)
        # One without the tag never left, or is new. The host may have come to rely on it.
        untouched, now = index_of(attachment.tag) != index, socket.if_indextoname(index)
        if untouched and (not attachment.parent or self._use_on_host(now)):
            return
        if index_of(name) not in (None, index):
            raise RefusedError(f"another interface of the host has taken the name {name}")
        refused = links.configure(index, attachment.host, awaits_lease=True)
        links.set_tag(index, attachment.tag, present=False)
        log.info("gave an interface back", interface=name, routes_left_out=refused)


def _complaint(attachment: Attachment) -> str:
    """A file's name, which is all that the runtime's error can be made to say."""
    return f"{attachment.pod.name}-is-not-in-this-pod"


def _mark_pod(folder: Path, uid: str) -> None:
    if uid and target_of(folder / "pod") != uid:
        (folder / "pod").unlink(missing_ok=True)
        (folder / "pod").symlink_to(uid)


def _is_namespace(file: Path) -> bool:
    return file.exists() and file.stat().st_dev == os.stat("/proc/self/ns/net").st_dev
