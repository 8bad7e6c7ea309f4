"""`bayplan doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.access import Access, asks_cluster_or_node
from bayplan.cli.completion import names_of
from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen
from bayplan.common.errors import ConfigError, bad_input


@asks_cluster_or_node
async def doctor(
    output: OutputOption = Format.TABLE,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 for warnings too.")] = False,
    node: Annotated[
        list[str] | None,
        typer.Option(
            help="Also check this node's own files and sockets, by a short-lived pod. Repeatable.",
            autocompletion=names_of("nodes"),
        ),
    ] = None,
    all_nodes: Annotated[bool, typer.Option("--all-nodes", help="As --node, for each.")] = False,
    *,
    access: Access,
    sysroot: Annotated[
        Path, typer.Option(envvar="BAYPLAN_SYSROOT", help="The runtime's sockets are under this.")
    ] = Path("/"),
    runtime_socket: Annotated[
        Path | None, typer.Option(help="Without it, the usual places are tried.")
    ] = None,
    runtime_config: Annotated[
        Path | None, typer.Option(help="containerd's config file, if not in a usual place.")
    ] = None,
    nri_socket: Annotated[
        Path | None, typer.Option(envvar="BAYPLAN_NRI_SOCKET", help="Default: run/nri/nri.sock.")
    ] = None,
    redis_url: Annotated[
        str | None, typer.Option(envvar="BAYPLAN_REDIS_URL", help="Call this Redis.")
    ] = None,
    redis_password_file: Annotated[
        Path | None, typer.Option(envvar="BAYPLAN_REDIS_PASSWORD_FILE", exists=True, dir_okay=False)
    ] = None,
    otlp_endpoint: Annotated[
        str | None, typer.Option(envvar="OTEL_EXPORTER_OTLP_ENDPOINT", help="Call this collector.")
    ] = None,
) -> None:
    """Check what bayplan depends on, and give a fix for each fault. Exits 1 if there is one."""
    from bayplan.cli.doctor.examination import Patient, examine
    from bayplan.cli.doctor.findings import findings_view
    from bayplan.common.inspection.host import Host
    from bayplan.informer.redis_client import check_redis_url

    if access.local and (node or all_nodes):
        raise ConfigError("--node and --all-nodes need the cluster, which --local leaves alone")
    with bad_input("--redis-url"):
        redis_url = redis_url and check_redis_url(redis_url)
    patient = Patient(
        access=access,
        host=Host(
            kubelet_dir=access.kubelet_dir,
            sysroot=sysroot,
            runtime_socket=runtime_socket,
            runtime_config=runtime_config,
            nri_socket=nri_socket,
        ),
        visits=frozenset(node or ()),
        visits_all=all_nodes,
        redis_url=redis_url,
        redis_password_file=redis_password_file,
        otlp_endpoint=otlp_endpoint,
    )
    findings = await examine(patient)
    data = {"findings": [asdict(each) | {"nodes": list(each.nodes)} for each in findings]}
    Screen(output).show(data, findings_view(findings, output is Format.WIDE))
    if any(each.level == "fault" or (strict and each.level == "warning") for each in findings):
        raise typer.Exit(1)
