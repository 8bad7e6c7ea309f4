"""`bayplan discover`: a first inventory for a machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from bayplan.cli.access import Access, asks_cluster
from bayplan.cli.completion import names_of
from bayplan.common.errors import ConfigError, bad_input

if TYPE_CHECKING:
    from bayplan.hardware.discover.suggestion import Survey


@asks_cluster
async def discover(
    sysroot: Annotated[
        Path | None, typer.Option(help="Read /dev and /sys under this folder, such as a capture.")
    ] = None,
    node: Annotated[
        str,
        typer.Option(
            help="Ask bayplan's service on this node of the cluster.",
            autocompletion=names_of("nodes"),
        ),
    ] = "",
    domain: Annotated[str, typer.Option(help="The domain of the resources.")] = "example.com",
    expose: Annotated[
        Literal["device-plugin", "dra"] | None,
        typer.Option(help="Default: dra with --node on Kubernetes 1.36+, else device-plugin."),
    ] = None,
    *,
    access: Access,
) -> None:
    """Print an inventory of the devices that a machine could offer."""
    from bayplan.hardware.discover.id_databases import IdDatabases
    from bayplan.hardware.discover.render import render
    from bayplan.hardware.discover.survey import survey
    from bayplan.hardware.inventory.resource import parse_resource_name

    with bad_input("--domain"):
        parse_resource_name(f"{domain}/name")
    root = sysroot or Path("/")
    if node and sysroot:
        raise ConfigError("give either --node or --sysroot")
    if access.names_a_cluster and not node:
        raise ConfigError("name the cluster's node with --node NAME")
    if not node and not ((root / "sys").is_dir() or (root / "dev").is_dir()):
        raise ConfigError(f"--sysroot: {root} is not a folder that holds a machine's dev or sys")
    found = await _from_node(access, node) if node else survey(root.absolute())
    machine = f"the machine at {root}" if sysroot else "this machine"
    text = render(
        found,
        machine=f"the node {node}" if node else machine,
        domain=domain,
        door=expose or found.door,
        names=IdDatabases([root, Path("/")]),
    )
    print(text, end="")


async def _from_node(access: Access, node: str) -> "Survey":
    """The survey recommends the door of the service that answers, so the better is asked first."""
    import msgspec

    from bayplan.cli.nodes.installation import Installation
    from bayplan.dra.api import minor_version
    from bayplan.dra.classes import EXTENDED_RESOURCES_SINCE
    from bayplan.hardware.discover.page import PAGE
    from bayplan.hardware.discover.suggestion import Survey

    async with access.client() as kube:
        services = ["device-plugin", "dra-driver"]
        if await minor_version(kube) >= EXTENDED_RESOURCES_SINCE:
            services.reverse()
        page = await (await Installation.find(kube)).ask_node(node, PAGE, services=services)
    return msgspec.json.decode(page, type=Survey)
