"""`bayplan doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from bayplan.cli.access import asks_cluster_or_node
from bayplan.cli.doctor.patient import Patient
from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen
from bayplan.common.errors import ConfigError, bad_input


@asks_cluster_or_node
async def doctor(
    output: OutputOption = Format.TABLE,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 for warnings too.")] = False,
    *,
    access: Patient,
) -> None:
    """Check what bayplan depends on, and give a fix for each fault. Exits 1 if there is one."""
    from bayplan.cli.doctor.examination import examine
    from bayplan.cli.doctor.findings import findings_view
    from bayplan.informer.redis_client import check_redis_url

    if access.local and (access.node or access.all_nodes):
        raise ConfigError("--node and --all-nodes need the cluster, which --local leaves alone")
    if access.redis_url:
        with bad_input("--redis-url"):
            check_redis_url(access.redis_url)
    findings = await examine(access)
    data = {"findings": [asdict(each) | {"nodes": list(each.nodes)} for each in findings]}
    Screen(output).show(data, findings_view(findings, output is Format.WIDE))
    if any(each.level == "fault" or (strict and each.level == "warning") for each in findings):
        raise typer.Exit(1)
