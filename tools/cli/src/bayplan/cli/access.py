"""How a command finds the cluster or the node: the options that kubectl has, and a few more."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayplan.common.errors import CommandError as CommandError

if TYPE_CHECKING:
    from bayplan.common.kube.credentials import Credentials

RUN_DIR = Path("/run/bayplan")
KUBELET_DIR = Path("/var/lib/kubelet")

KubeconfigOption = Annotated[
    Path | None, typer.Option(help="Without it: $KUBECONFIG, else ~/.kube/config.")
]
ContextOption = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
LocalOption = Annotated[
    bool, typer.Option("--local", help="Read this node's sockets, and leave the cluster alone.")
]
RunDirOption = Annotated[
    Path, typer.Option(envvar="BAYPLAN_RUN_DIR", help="Where this node's sockets are.")
]
KubeletDirOption = Annotated[
    Path, typer.Option(envvar="BAYPLAN_KUBELET_DIR", help="Kubelet's root folder on this node.")
]
WatchOption = Annotated[bool, typer.Option("--watch", "-w", help="Print again at every change.")]


@dataclass(frozen=True, kw_only=True)
class Access:
    kubeconfig: Path | None = None
    context: str | None = None
    local: bool = False
    run_dir: Path = RUN_DIR
    kubelet_dir: Path = KUBELET_DIR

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
