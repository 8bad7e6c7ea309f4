"""`bayplan plan`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.access import Access, asks_cluster, run
from bayplan.cli.commands.topology import ConfigOption, LabelOption, SysrootOption, parse_labels
from bayplan.cli.output import Format, OutputOption, some, warn
from bayplan.cli.screen import Screen
from bayplan.common.cpulist import format_cpulist
from bayplan.common.errors import ConfigError, bad_input
from bayplan.hardware.inventory.placement import parse_reserved_cpus
from bayplan.hardware.topology import Machine
from bayplan.placement import CpuOption, Policy, Scope, Settings


@asks_cluster
def plan(
    filename: Annotated[
        list[Path],
        typer.Option(
            "--filename", "-f", metavar="FILE", help="Workloads, or a folder; - is standard input."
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
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Try them on the live nodes, with what those hold.")
    ] = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit 1 for a refused pod, or what is unknown or left out."),
    ] = False,
    output: OutputOption = Format.TABLE,
    *,
    access: Access,
) -> None:
    """Show where pods would go, and why: on this machine if it were empty, or on the cluster."""
    from bayplan.cli.cluster.empty import empty_machine
    from bayplan.cli.machine.survey import survey
    from bayplan.cli.plan.placing import on_machine
    from bayplan.cli.plan.view import cluster_data, cluster_view, plan_data, plan_view
    from bayplan.cli.workloads.manifests import manifests_of, uncounted
    from bayplan.cli.workloads.objects import names_of, read_objects

    settings_given = topology_policy or topology_scope or reserved_cpus or cpu_option
    if cluster and (config or label or settings_given or sysroot != Path("/")):
        raise ConfigError("with --cluster, each node's own machine and settings are used")
    if access.names_a_cluster and not cluster:
        raise ConfigError("--kubeconfig and --context go with --cluster")
    credentials = access.credentials() if cluster else None
    objects = read_objects(filename, warn, credentials.namespace if credentials else "")
    screen, wide = Screen(output), output is Format.WIDE
    if cluster:
        from bayplan.cli.plan.cluster import look_at, on_cluster

        live, named = run(look_at(access, {each.identity.namespace for each in objects}))
        pods = list(on_cluster(live, manifests_of(objects, names_of(filename), warn, named)))
        screen.show(cluster_data(pods), cluster_view(pods, wide))
    else:
        manifests = manifests_of(objects, names_of(filename), warn)
        found = survey(sysroot, config, parse_labels(label))
        settings = Settings.from_config(found.inventory.placement)
        settings = replace(
            settings,
            topology_policy=topology_policy or settings.topology_policy,
            topology_scope=topology_scope or settings.topology_scope,
            cpu_options=frozenset(cpu_option or settings.cpu_options),
        )
        if reserved_cpus is not None:
            settings = replace(settings, reserved_cpus=_reserved(reserved_cpus, found.machine))
        machine = empty_machine(found, settings, with_cpus=any(m.new_pod.claims for m in manifests))
        pods = list(on_machine(machine, manifests))
        screen.show(plan_data(pods), plan_view(found, pods, settings, wide))
    faults = {
        "refused": [pod.manifest.name for pod in pods if pod.refused],
        "cannot tell": [pod.manifest.name for pod in pods if pod.undecided],
        "unknown": list(dict.fromkeys(name for pod in pods for name in pod.unknown)),
        "left out": uncounted(objects),
    }
    if strict and any(faults.values()):
        warn("; ".join(f"{what}: {some(names)}" for what, names in faults.items() if names))
        raise typer.Exit(1)


def _reserved(text: str, machine: Machine) -> frozenset[int]:
    with bad_input("--reserved-cpus"):
        cpus = parse_reserved_cpus(text)
    if unknown := cpus - machine.cpu_ids - machine.offline_cpus:
        raise ConfigError(
            f"--reserved-cpus: the machine has no CPU {format_cpulist(unknown)}; "
            f"its online CPUs are {format_cpulist(machine.cpu_ids)}"
        )
    return cpus
