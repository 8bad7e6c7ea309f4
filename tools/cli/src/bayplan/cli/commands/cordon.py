"""`bayplan cordon` and `bayplan uncordon`."""

from typing import Annotated

import typer

from bayplan.cli.access import Access, ContextOption, KubeconfigOption
from bayplan.cli.completion import node_names

NodeArgument = Annotated[str, typer.Argument(help="The device's node.", autocompletion=node_names)]
ResourceArgument = Annotated[str, typer.Argument(help="Such as example.com/gpu.")]
IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="As `bayplan devices` and `bayplan status` print it.")
]


def cordon(
    node: NodeArgument,
    resource: ResourceArgument,
    device_id: IdArgument,
    reason: Annotated[str, typer.Option(help="Why; `bayplan status` shows it.")] = "",
    force: Annotated[
        bool, typer.Option("--force", help="Even if the node does not have the device now.")
    ] = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Keep new pods off one device. A pod that holds it keeps it."""
    from bayplan.cli.nodes.cordons import add_cordon
    from bayplan.cli.screen import run

    access = Access(kubeconfig=kubeconfig, context=context)
    run(add_cordon(access, node, resource, device_id, reason, force=force))


def uncordon(
    node: NodeArgument,
    resource: ResourceArgument,
    device_id: IdArgument,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Put a cordoned device back in service."""
    from bayplan.cli.nodes.cordons import remove_cordon
    from bayplan.cli.screen import run

    run(remove_cordon(Access(kubeconfig=kubeconfig, context=context), node, resource, device_id))
