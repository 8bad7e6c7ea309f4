"""The ORM's controller of interrupts, on the kernel's own /proc/irq."""

from pathlib import Path

from bayplan.common.cpulist import parse_cpulist
from bayplan.orm import Settings
from bayplan.orm.enforce.controller import CpuLayout
from bayplan.orm.enforce.interrupts import Interrupts
from bayplan.orm.state.records import Confinement
from hardware.lab import sh
from hardware.machine import NODE_CPUS

IRQ = Path("/proc/irq")
EVERY, OWN = frozenset(range(8)), frozenset({5})


def masks():
    return {f.parent.name: parse_cpulist(f.read_text()) for f in IRQ.glob("*/smp_affinity_list")}


def counts(numbers):
    rows = (line.split() for line in Path("/proc/interrupts").read_text().splitlines())
    own = [row[1:9] for row in rows if row[0].removesuffix(":") in numbers]
    return [sum(map(int, column)) for column in zip(*own, strict=True)]


def test_a_vfs_interrupts_fire_only_on_its_pods_cpu_and_all_masks_return(pf, peer, tmp_path):
    [vf] = pf.make_vfs(1)
    layout = CpuLayout(
        shared=Confinement(EVERY - OWN),
        by_id={},
        by_cpus={},
        held={"pod": OWN},
        exclusive=OWN,
        interrupts={vf.address: OWN},
        unaided=False,
    )
    settings, before = Settings(node_name="guest", run_dir=tmp_path), masks()
    default = (IRQ / "default_smp_affinity").read_text()
    Interrupts(settings).apply(layout)
    try:
        vf.raise_link()  # Only now does it have interrupts.
        outcome = Interrupts(settings).apply(layout)
        own = {each.name for each in (vf.sysfs / "msi_irqs").iterdir()} & masks().keys()
        assert own
        assert all(masks()[number] == OWN for number in own)
        stuck = [number for number, mask in masks().items() if mask & OWN and number not in own]
        assert len(stuck) < len(before) / 2
        assert (bool(stuck), outcome.faults) == ("pod" in outcome.flags, ())

        sh(f"ip address add 192.0.2.9/32 dev {vf.interface}")
        ping = f"/guest/busybox ping -c 2 -W 1 -I {vf.interface} {peer} || true"
        sh(ping)  # A mask takes effect at the next interrupt.
        first = counts(own)
        sh(ping)
        assert {cpu for cpu, count in enumerate(counts(own)) if count > first[cpu]} == OWN
    finally:
        Interrupts(settings).stand_down()
    # Left alone, the kernel gives a new interrupt the CPUs of its device's NUMA node.
    assert masks() == dict.fromkeys(own, NODE_CPUS[1]) | before
    assert (IRQ / "default_smp_affinity").read_text() == default
