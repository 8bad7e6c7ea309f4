"""The options of `bayplan doctor`. This module must stay quick to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.access import Access
from bayplan.cli.completion import names_of


@dataclass(frozen=True, kw_only=True)
class Patient(Access):
    """Says what is to be examined, and how each part may be reached. Each field is an option."""

    node: Annotated[
        list[str] | None,
        typer.Option(
            help="Also check this node's own files and sockets, by a short-lived pod. Repeatable.",
            autocompletion=names_of("nodes"),
        ),
    ] = None
    all_nodes: Annotated[bool, typer.Option("--all-nodes", help="As --node, for each.")] = False
    sysroot: Annotated[
        Path, typer.Option(envvar="BAYPLAN_SYSROOT", help="The runtime's sockets are under this.")
    ] = Path("/")
    runtime_socket: Annotated[
        Path | None, typer.Option(help="Without it, the usual places are tried.")
    ] = None
    runtime_config: Annotated[
        Path | None, typer.Option(help="containerd's config file, if not in a usual place.")
    ] = None
    nri_socket: Annotated[
        Path | None, typer.Option(envvar="BAYPLAN_NRI_SOCKET", help="Default: run/nri/nri.sock.")
    ] = None
    redis_url: Annotated[
        str | None, typer.Option(envvar="BAYPLAN_REDIS_URL", help="Call this Redis.")
    ] = None
    redis_password_file: Annotated[
        Path | None, typer.Option(envvar="BAYPLAN_REDIS_PASSWORD_FILE", exists=True, dir_okay=False)
    ] = None
    otlp_endpoint: Annotated[
        str | None, typer.Option(envvar="OTEL_EXPORTER_OTLP_ENDPOINT", help="Call this collector.")
    ] = None
