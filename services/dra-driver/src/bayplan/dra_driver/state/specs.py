"""One CDI spec for each claim. Its device names double as a second record of what is held."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from bayplan.common.files import FileIdentity, identify
from bayplan.dra.claims import UID
from bayplan.dra_driver.offer import GROUP_SUFFIX, Offer, physical_name, share_size
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.hardware.cdi import build_spec, container_edits, write_spec
from bayplan.hardware.device import Device, DeviceNode, Mount, container_env, kept_apart
from bayplan.node.proofs import proof_mounts

MAX_SPEC_BYTES = 16 << 20
_ADMIN = "admin"
_NOWHERE = "/dev/bayplan"
"""No such folder exists. A container that is given a path in it cannot start."""
_DEVICE_NAME = re.compile(rf"({UID})_([a-z0-9-]{{1,63}})(?:_([A-Za-z0-9-]+))?")


class SpecEntry(NamedTuple):
    """What the name of one device of a spec says about the claim that holds it."""

    uid: str
    device: str
    admin: bool
    share_id: str
    group: str = ""


class _Named(msgspec.Struct):
    name: str


class _Spec(msgspec.Struct):
    devices: list[_Named]


class Specs:
    """Writes and reads the claims' CDI specs. The methods that touch files block."""

    def __init__(self, root: Path, *, driver: str, sysroot: Path) -> None:
        self.root = root
        self._kind = f"{driver}/claim"
        self._prefix = f"{driver}-claim_"
        self._sysroot = sysroot
        self._written: dict[str, tuple[Record, Offer, FileIdentity | None]] = {}

    def path(self, uid: str) -> Path:
        return self.root / f"{self._prefix}{uid}.json"

    def cdi_names(self, record: Record, grant: Grant, offer: Offer) -> tuple[str, ...]:
        """Ours, then those of the vendor's own specs."""
        offered = offer.find(grant.device)
        vendors = offered.device.cdi_names if offered else ()
        return f"{self._kind}={_name(record, grant)}", *vendors

    def write(
        self, records: Iterable[Record], offer: Offer, step_env: Mapping[str, Mapping[str, str]]
    ) -> dict[str, bool | OSError]:
        """By UID: whether the file had to change. `step_env` is by entry.

        A claim is left out, and keeps the spec that it has, while one of its devices is unknown.
        """
        edits = _Edits(offer, step_env, self._sysroot)
        outcomes: dict[str, bool | OSError] = {}
        for record in records:
            uid, path = record.uid, self.path(record.uid)
            try:
                if all(
                    offer.find(grant.device) or _is_unplugged(grant, offer)
                    for grant in record.grants
                ):
                    devices = {_name(record, grant): edits.of(grant) for grant in record.grants}
                    outcomes[uid] = write_spec(path, build_spec(self._kind, devices))
                self._written[uid] = record, offer, identify(path)
            except OSError as error:
                outcomes[uid] = error
        return outcomes

    def is_current(self, record: Record, offer: Offer) -> bool:
        """Whether the file is as this instance wrote it, from this very record and offer."""
        known = self._written.get(record.uid)
        return bool(
            known
            and known[0] == record
            and known[1] is offer
            and known[2] == identify(self.path(record.uid))
        )

    def remove(self, uids: Iterable[str]) -> None:
        for uid in uids:
            with suppress(FileNotFoundError, NotADirectoryError):
                self.path(uid).unlink()

    def forget(self, uid: str) -> None:
        self._written.pop(uid, None)

    def uids(self) -> set[str]:
        try:
            names = os.listdir(self.root)
        except (FileNotFoundError, NotADirectoryError):
            return set()
        pattern = re.compile(rf"{re.escape(self._prefix)}({UID})\.json")
        return {match[1] for name in names if (match := pattern.fullmatch(name))}

    def read(self, uid: str) -> list[SpecEntry]:
        """What the claim's spec names. Empty if the spec cannot be read."""
        with suppress(OSError, ValueError, RecursionError), self.path(uid).open("rb") as file:
            spec = msgspec.json.decode(file.read(MAX_SPEC_BYTES), type=_Spec)
            found = (self.parse(f"{self._kind}={device.name}") for device in spec.devices)
            return [each for each in found if each and each.uid == uid]
        return []

    def parse(self, cdi_name: str) -> SpecEntry | None:
        kind, _, name = cdi_name.partition("=")
        if kind != self._kind or not (match := _DEVICE_NAME.fullmatch(name)):
            return None
        uid, device, mark = match.groups("")
        if mark.endswith(GROUP_SUFFIX):
            return SpecEntry(uid, device, False, "", mark)
        return SpecEntry(uid, device, mark == _ADMIN, "" if mark == _ADMIN else mark)


def _is_unplugged(grant: Grant, offer: Offer) -> bool:
    """Its resource is as it was when the claim was prepared, but the device is not in it."""
    origin = offer.origins.get(grant.resource)
    return (
        bool(origin) and grant.origin in ("", origin) and grant.physical_name not in offer.devices
    )


def _name(record: Record, grant: Grant) -> str:
    mark = _ADMIN if grant.admin else grant.group or grant.share_id
    return "_".join(filter(None, [record.uid, grant.device, mark]))


class _Edits:
    """Works out what each device of a spec adds to a container.

    Where two devices set one variable, a runtime keeps the last. So devices that meet in a
    container all set the combined value, and each also sets its own under a name of its own.
    Where two want one path, the later gets a suffix.
    """

    def __init__(
        self, offer: Offer, step_env: Mapping[str, Mapping[str, str]], sysroot: Path
    ) -> None:
        self._offer = offer
        self._step_env = step_env
        self._sysroot = sysroot
        self._combined: dict[tuple[str, ...], dict[str, str]] = {}
        self._placed: dict[tuple[str, ...], list[Device]] = {}

    def of(self, grant: Grant) -> dict[str, object]:
        group = grant.beside or (grant.device,)
        if group not in self._combined:
            self._placed[group] = kept_apart(map(self._device, group))
            self._combined[group] = container_env(self._placed[group])
        position = group.index(grant.device)
        device, index = self._placed[group][position], str(position)
        # Its device nodes may be another device's by now, so a container that restarts must wait.
        if _is_unplugged(grant, self._offer):
            path = f"{_NOWHERE}/{grant.device}-is-unplugged"
            device = replace(device, nodes=(DeviceNode(path, path),), mounts=())
        elif (offered := self._offer.find(grant.device)) and offered.withheld:
            path = f"{_NOWHERE}/{grant.device}-is-withheld"
            device = replace(device, nodes=(), mounts=(Mount(path, path),))
        else:
            proofs = proof_mounts(device, grant.device)
            device = replace(device, mounts=(*device.mounts, *proofs))
        prefix = _variable(f"BAYPLAN_DEVICE_{grant.device}")
        env = {prefix: device.id} | _shares_of(grant.shares_beside or (grant.device,))
        for name, value in device.env.items():
            plain = name.replace("{index}", index)
            env[plain] = self._combined[group][plain]
            env[_variable(f"{prefix}_{name.replace('{index}', '')}")] = value
        edits = container_edits(device, self._sysroot)
        edits["env"] = [f"{name}={value}" for name, value in env.items()]
        for name, added in grant.added.edits.items():
            edits[name] = [*edits.get(name, ()), *added]
        return edits

    def _device(self, name: str) -> Device:
        offered = self._offer.find(name)
        device = offered.device if offered else Device(id=name)
        added = self._step_env.get(name)
        return replace(device, env={**device.env, **added}) if added else device


def _shares_of(names: Iterable[str]) -> dict[str, str]:
    """The variable that tells a container with these entries its memory on each device."""
    sums: Counter[str] = Counter()
    for name in filter(share_size, names):
        sums[physical_name(name)] += share_size(name)
    return {"BAYPLAN_SHARE_BYTES": ",".join(map(str, sums.values()))} if sums else {}


def _variable(text: str) -> str:
    return re.sub("[^A-Z0-9]", "_", text.upper()).rstrip("_")
