"""bayplan plan"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayplan.cli.commands.topology import ConfigOption, LabelOption, SysrootOption
from bayplan.cli.output import Format, OutputOption, console, print_data
from bayplan.common.cpulist import format_cpulist
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.placement import parse_reserved_cpus
from bayplan.placement import CpuOption, Policy, Scope, Settings

if TYPE_CHECKING:
    from bayplan.hardware.topology import Machine


def plan(
    filename: Annotated[
        list[Path],
        typer.Option(
            "--filename", "-f", metavar="FILE", help="Pods or workloads; - is standard input."
        ),
    ],
    sysroot: SysrootOption = Path("/"),
    config: ConfigOption = None,
    label: LabelOption = None,
    topology_policy: Annotated[
        Policy | None, typer.Option(help="In place of the inventory's, or of best-effort.")
    ] = None,
    topology_scope: Annotated[Scope | None, typer.Option(help="What is aligned as one.")] = None,
    reserved_cpus: Annotated[
        str | None,
        typer.Option(metavar="LIST|none", help="Never exclusive. The default is the lowest core."),
    ] = None,
    cpu_option: Annotated[
        list[CpuOption] | None, typer.Option(help="One of kubelet's static policy options.")
    ] = None,
    output: OutputOption = Format.TABLE,
) -> None:
    """Show where pods would go on this machine, if it were empty, and why. Changes nothing."""
    from bayplan.cli.dry_run import dry_run
    from bayplan.cli.machine.survey import survey
    from bayplan.cli.manifests import read_manifests
    from bayplan.cli.output import warn
    from bayplan.cli.plan_view import plan_data, plan_view

    manifests = read_manifests(filename, warn)
    found = survey(sysroot, config, label or ())
    settings = Settings.from_config(found.inventory.placement)
    settings = replace(
        settings,
        topology_policy=topology_policy or settings.topology_policy,
        topology_scope=topology_scope or settings.topology_scope,
        cpu_options=frozenset(cpu_option or settings.cpu_options),
    )
    if reserved_cpus is not None:
        settings = replace(settings, reserved_cpus=_reserved(reserved_cpus, found.machine))
    pods = list(dry_run(found, manifests, settings))
    if not print_data(plan_data(pods), output):
        screen = console()
        for part in plan_view(found, pods, settings, output is Format.WIDE):
            screen.print(part)


def _reserved(text: str, machine: "Machine") -> frozenset[int]:
    try:
        cpus = parse_reserved_cpus(text)
    except ValueError as error:
        raise ConfigError(f"--reserved-cpus: {error}") from None
    if unknown := cpus - machine.cpu_ids - machine.offline_cpus:
        raise ConfigError(
            f"--reserved-cpus: the machine has no CPU {format_cpulist(unknown)}; "
            f"its online CPUs are {format_cpulist(machine.cpu_ids)}"
        )
    return cpus
