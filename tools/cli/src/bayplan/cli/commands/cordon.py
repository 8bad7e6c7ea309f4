"""`bayplan cordon`, `bayplan drain` and `bayplan uncordon`."""

from typing import Annotated

import typer

from bayplan.cli.access import Access, asks_cluster
from bayplan.cli.completion import names_of
from bayplan.common.errors import bad_input

NodeArgument = Annotated[
    str, typer.Argument(help="The device's node.", autocompletion=names_of("nodes"))
]
ResourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="[RESOURCE]",
        help="Such as example.com/gpu. The device may stand here, if only one resource has it.",
    ),
]
DeviceArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="DEVICE",
        help="Its id or the beginning of that, its PCI address, or its device node.",
        show_default=False,
    ),
]
ReasonOption = Annotated[str, typer.Option(help="Why; `bayplan status` shows it.")]


@asks_cluster
async def cordon(
    node: NodeArgument,
    resource: ResourceArgument,
    device: DeviceArgument = None,
    reason: ReasonOption = "",
    force: Annotated[
        bool, typer.Option("--force", help="Even if the node does not have the device now.")
    ] = False,
    *,
    access: Access,
) -> None:
    """Keep new pods off one device. A pod that holds it keeps it."""
    from bayplan.cli.nodes.cordons import add_cordon, target_of

    await add_cordon(access, target_of(node, resource, device), reason, force=force)


@asks_cluster
async def drain(
    node: NodeArgument,
    resource: ResourceArgument,
    device: DeviceArgument = None,
    reason: ReasonOption = "",
    force: Annotated[
        bool, typer.Option("--force", help="Also evict a pod that no controller would replace.")
    ] = False,
    delete_emptydir_data: Annotated[
        bool, typer.Option("--delete-emptydir-data", help="Also evict a pod that has an emptyDir.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say which pods would go, and change nothing.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait, such as 90s.")
    ] = "5m",
    *,
    access: Access,
) -> None:
    """Cordon one device, evict the pods that hold it, and wait until it is free."""
    from bayplan.cli.nodes import draining
    from bayplan.cli.nodes.cordons import target_of
    from bayplan.common.flags import parse_duration

    with bad_input("--timeout"):
        seconds = parse_duration(timeout)
    target = target_of(node, resource, device)
    async with access.client() as kube:
        work = draining.Drain(kube, access, target, force, delete_emptydir_data, seconds)
        await work.run(reason, dry_run=dry_run)


@asks_cluster
async def uncordon(
    node: NodeArgument,
    resource: ResourceArgument,
    device: DeviceArgument = None,
    *,
    access: Access,
) -> None:
    """Put a cordoned device back in service."""
    from bayplan.cli.nodes.cordons import remove_cordon, target_of

    await remove_cordon(access, target_of(node, resource, device))
