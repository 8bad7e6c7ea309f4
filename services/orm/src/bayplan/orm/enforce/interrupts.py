"""Puts a claimed device's interrupts on its container's CPUs, and keeps others off exclusive ones.

The kernel tells of no new interrupt and no changed mask, so each pass reads them all. A mask is
saved before it is first changed, in the run folder: a reboot loses both the change and the record.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from bayplan.common.checkpoint import Checkpoint
from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.orm.enforce.controller import CpuLayout, PassOutcome
from bayplan.orm.metrics import INTERRUPT_WRITES, UNMOVABLE_INTERRUPTS
from bayplan.orm.settings import Settings

DEFAULT = "default"
"""Stands among the interrupts' numbers for the mask with which a new one begins."""
MAX_NAMED = 4
Masks = dict[str, frozenset[int]]
"""By an interrupt's number."""


class SavedMasks(Struct, frozen=True):
    """What the node's interrupts were set to, before they were steered."""

    masks: Masks = field(default_factory=dict)
    seen: frozenset[str] = frozenset()
    """Every interrupt of the last pass. Any other began with the default that the ORM had set."""


class Interrupts:
    """The controller of interrupts' affinities. It reads nothing unless asked to steer."""

    def __init__(self, settings: Settings) -> None:
        self._folder = settings.interrupts
        self._devices = settings.sysroot / "sys/bus/pci/devices"
        self._numa_nodes = settings.sysroot / "sys/devices/system/node"
        self._cgroups = settings.cgroups
        path = settings.run_dir / "orm/interrupts.json"
        self._file = Checkpoint(path, SavedMasks, kind="orm-interrupts")
        self._saved: SavedMasks | None = None

    def obstacle(self) -> str:
        """Says why no interrupt can be steered; empty if nothing is in the way."""
        if os.access(self._mask_file(DEFAULT), os.W_OK):
            return ""
        return (
            f"interrupts are not steered, since the host's /proc/irq is not writable at "
            f"{self._folder}; turn on the component network"
        )

    def apply(self, layout: CpuLayout) -> PassOutcome:
        try:
            if layout.interrupts is None or not layout.exclusive:
                self.stand_down()
                return PassOutcome()
            return PassOutcome() if self.obstacle() else self._steer(layout, layout.interrupts)
        except OSError as error:
            return PassOutcome(faults=(f"steering has failed: {error}",))

    def stand_down(self) -> None:
        """Give every interrupt the mask that it had."""
        UNMOVABLE_INTERRUPTS.set(0)
        if not self._load().masks:
            return
        if self.obstacle():
            raise OSError(f"interrupts' old masks cannot be put back without {self._folder}")
        now = self._read()
        self._write(now, self._originals(now))
        self._save(SavedMasks())

    def _steer(self, layout: CpuLayout, devices: Mapping[str, frozenset[int]]) -> PassOutcome:
        now = self._read()
        originals = self._originals(now)
        claimed = {n: cpus for address, cpus in devices.items() for n in self._numbers(address)}
        wanted = {
            number: claimed.get(number) or _kept_off(originals.get(number, mask), layout)
            for number, mask in now.items()
        }
        # One that is at its old mask again, and should be, is left to its operator from here on.
        kept = {
            number: original
            for number, mask in now.items()
            if not (original := originals.get(number, mask)) == mask == wanted[number]
        }
        self._save(SavedMasks(kept, frozenset(now)))
        stuck = self._write(now, wanted)
        UNMOVABLE_INTERRUPTS.set(len(stuck))
        flags = {
            uid: f"these interrupts cannot be moved to or from its CPUs: {self._name(numbers)}"
            for uid, cpus in layout.held.items()
            if (numbers := [n for n in stuck if cpus & (now[n] ^ wanted[n])])
        }
        rival = "irqbalance is running, and moves interrupts back onto exclusive CPUs; stop it"
        return PassOutcome(flags=flags, faults=(rival,) if self._irqbalance_runs() else ())

    def _originals(self, now: Masks) -> Masks:
        """The old masks of the interrupts that the ORM has changed, or that inherited a change."""
        saved = self._load()
        originals = {number: mask for number, mask in saved.masks.items() if number in now}
        if default := originals.get(DEFAULT):
            for number in now.keys() - saved.seen:
                near = self._cpus_near(number)
                if now[number] == (now[DEFAULT] & near or now[DEFAULT]):
                    originals[number] = default & near or default
        return originals

    def _cpus_near(self, number: str) -> frozenset[int]:
        """The kernel narrows a new interrupt's default mask to its NUMA node, if it has one."""
        with suppress(OSError):
            node = (self._folder / number / "node").read_text().strip()
            return parse_cpulist((self._numa_nodes / f"node{node}/cpulist").read_text())
        return frozenset()

    def _numbers(self, address: str) -> list[str]:
        """A device's own interrupts. A legacy line is left out, since others may share it."""
        with suppress(OSError):
            return os.listdir(self._devices / address / "msi_irqs")
        return []

    def _mask_file(self, number: str) -> str:
        name = "default_smp_affinity" if number == DEFAULT else f"{number}/smp_affinity_list"
        return f"{self._folder}/{name}"

    def _read(self) -> Masks:
        masks = {}
        for number in (DEFAULT, *filter(str.isdecimal, os.listdir(self._folder))):
            with suppress(FileNotFoundError), open(self._mask_file(number)) as file:
                masks[number] = (_from_hex if number == DEFAULT else parse_cpulist)(file.read())
        return masks

    def _write(self, now: Masks, wanted: Masks) -> list[str]:
        """Gives those that the kernel refuses to move, such as a disk's queue for each CPU."""
        stuck = []
        for number, mask in ((n, mask) for n, mask in wanted.items() if mask != now[n]):
            try:
                text = _to_hex(mask) if number == DEFAULT else format_cpulist(mask)
                Path(self._mask_file(number)).write_text(f"{text}\n")
                INTERRUPT_WRITES.inc()
            except FileNotFoundError:
                continue
            except OSError:
                stuck.append(number)
        return stuck

    def _name(self, numbers: Iterable[str]) -> str:
        """24 (nvme0q1), 25 (nvme0q2) and 7 more."""
        named, ordered = [], sorted(numbers, key=lambda number: (len(number), number))
        for number in ordered[:MAX_NAMED]:
            handler = min(
                (e.name for e in self._folder.glob(f"{number}/*") if e.is_dir()), default=""
            )
            named.append(f"{number} ({handler})" if handler else number)
        more = len(ordered) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")

    def _irqbalance_runs(self) -> bool:
        """The ORM sees no process of the host's, but a service has a cgroup while it runs."""
        units = ("system.slice/irqbalance.service", "openrc.irqbalance", "openrc/irqbalance")
        roots = self._cgroups, self._cgroups / "systemd"
        return any((root / unit).is_dir() for root in roots for unit in units)

    def _load(self) -> SavedMasks:
        if self._saved is None:
            lost = "interrupts' old masks are lost until a reboot"
            self._saved = self._file.load_if_sound(lost) or SavedMasks()
        return self._saved

    def _save(self, saved: SavedMasks) -> None:
        if saved != self._saved:
            self._file.save(saved) if saved.masks else self._file.remove()
            self._saved = saved


def _kept_off(mask: frozenset[int], layout: CpuLayout) -> frozenset[int]:
    """The mask without exclusive CPUs; the shared pool, if it would have none of that left."""
    rest, pool = mask - layout.exclusive, layout.shared.cpus
    return rest if rest == mask or rest & pool else pool


def _from_hex(text: str) -> frozenset[int]:
    bits = int(text.replace(",", ""), 16)
    return frozenset(cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1)


def _to_hex(cpus: frozenset[int]) -> str:
    """The kernel reads a mask in words of 32 bits, with commas between."""
    bits = sum(1 << cpu for cpu in cpus)
    return ",".join(f"{bits >> at & 0xFFFFFFFF:x}" for at in range(max(cpus) // 32 * 32, -1, -32))
