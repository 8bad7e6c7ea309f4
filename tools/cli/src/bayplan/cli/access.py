"""How a command finds the cluster or the node: the options that kubectl has, and a few more."""

import inspect
import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from bayplan.cli.output import warn
from bayplan.common.errors import CommandError

if TYPE_CHECKING:
    from bayplan.common.kube.client import KubeClient
    from bayplan.common.kube.credentials import Credentials
    from bayplan.common.kube.resources import Resource

T = TypeVar("T")
WatchOption = Annotated[bool, typer.Option("--watch", "-w", help="Print again at every change.")]


@dataclass(frozen=True, kw_only=True)
class Access:
    """Says where a command looks: in a cluster, or at this node. Each field is an option."""

    kubeconfig: Annotated[
        Path | None, typer.Option(help="Without it: $KUBECONFIG, else ~/.kube/config.")
    ] = None
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")] = None
    local: Annotated[
        bool, typer.Option("--local", help="Read this node's sockets, and leave the cluster alone.")
    ] = False
    run_dir: Annotated[
        Path, typer.Option(envvar="BAYPLAN_RUN_DIR", help="Where this node's sockets are.")
    ] = Path("/run/bayplan")
    kubelet_dir: Annotated[
        Path, typer.Option(envvar="BAYPLAN_KUBELET_DIR", help="Kubelet's root folder on this node.")
    ] = Path("/var/lib/kubelet")

    @property
    def names_a_cluster(self) -> bool:
        """Then the answer must be that cluster's, never this node's."""
        return bool(self.kubeconfig or self.context)

    def credentials(self) -> "Credentials | None":
        """None with --local, and where no cluster is configured or asked for."""
        from bayplan.common.kube.credentials import (
            NoClusterError,
            load_credentials,
            users_kubeconfig,
        )

        if self.local:
            return None
        try:
            return load_credentials(self.kubeconfig or users_kubeconfig(), context=self.context)
        except NoClusterError:
            if self.names_a_cluster:
                raise
            return None

    def client(self) -> "KubeClient":
        """For a command that cannot do without a cluster. Raises CommandError."""
        from bayplan.common.kube.client import KubeClient

        if not (credentials := self.credentials()):
            raise CommandError("no cluster is configured; pass --kubeconfig")
        return KubeClient(credentials)


async def list_if_allowed(
    kube: "KubeClient", resource: "Resource", schema: type[T], **where: str
) -> list[T] | None:
    """None where the API server refuses or fails, for an answer that can do without the objects."""
    from bayplan.common.kube.client import ApiError

    try:
        return (await kube.list_all(resource, schema, **where)).items
    except ApiError:
        return None


def run(work: Coroutine[Any, Any, T]) -> T:
    """Runs the part of a command that talks to a cluster or a node. A failure exits 1."""
    import asyncio

    from bayplan.common.kube.client import ApiError
    from bayplan.common.logs import configure_logging

    # The shared code logs as a service would, which must not end up in a script's JSON.
    configure_logging("cli", os.environ.get("BAYPLAN_LOG_LEVEL", "error"))
    try:
        return asyncio.run(work)
    except (CommandError, ApiError) as error:
        warn(str(error))
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def asks_cluster_or_node(
    command: Callable[..., Any], only: Sequence[str] = ()
) -> Callable[..., None]:
    """Shows typer the fields of `access` in place of that parameter. A coroutine is run."""
    parameters = inspect.signature(command).parameters
    kind = parameters["access"].annotation
    options = inspect.signature(kind).parameters

    @wraps(command)
    def with_access(**given: Any) -> None:
        access = kind(**{name: given.pop(name) for name in only or options})
        if work := command(**given, access=access):
            run(work)

    shown = []
    for each in parameters.values():
        shown += [options[name] for name in only or options] if each.name == "access" else [each]
    with_access.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    return with_access


asks_cluster = partial(asks_cluster_or_node, only=["kubeconfig", "context"])
