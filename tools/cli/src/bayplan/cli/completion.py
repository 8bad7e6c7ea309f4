"""Completes the names of pods, nodes and namespaces. Whatever goes wrong, it offers nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.access import Access
from bayplan.common.errors import ConfigError

DEADLINE_SECONDS = 5.0


def names_of(plural: str) -> Callable[[typer.Context, str], list[str]]:
    """An `autocompletion` that offers the cluster's objects of this kind."""
    return lambda ctx, incomplete: _names(ctx, plural, incomplete)


NodeArgument = Annotated[
    str,
    typer.Argument(help="Only this node.", show_default=False, autocompletion=names_of("nodes")),
]
NamespaceOption = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        help="Only this namespace's pods.",
        autocompletion=names_of("namespaces"),
    ),
]


def _names(context: typer.Context, plural: str, prefix: str) -> list[str]:
    import asyncio

    from bayplan.common.kube.client import ApiError, KubeClient
    from bayplan.common.kube.objects import KubeObject
    from bayplan.common.kube.resources import Resource

    given = context.params
    access = Access(
        kubeconfig=Path(given["kubeconfig"]) if given.get("kubeconfig") else None,
        context=given.get("context"),
        local=bool(given.get("local")),
    )

    async def ask() -> set[str]:
        if not (credentials := access.credentials()):
            return set()
        namespace = ""
        if plural == "pods" and not given.get("all_namespaces"):
            namespace = given.get("namespace") or credentials.namespace or "default"
        async with asyncio.timeout(DEADLINE_SECONDS), KubeClient(credentials) as kube:
            found = await kube.list_all(Resource("", "v1", plural), KubeObject, namespace=namespace)
        return {each.metadata.name for each in found.items}

    try:
        return sorted(name for name in asyncio.run(ask()) if name.startswith(prefix))
    except (ApiError, ConfigError, TimeoutError):
        return []
