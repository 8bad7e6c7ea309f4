"""bayplan's service accounts: the namespace that they are in, and short-lived tokens of them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import SERVICE_ACCOUNTS, Resource

DEFAULT_NAMESPACE = "bayplan-system"
CLI_ACCOUNT = "bayplan-cli"
TOKEN_SECONDS = 600
"""The shortest life that the API server allows."""
CLUSTER_ROLE_BINDINGS = Resource("rbac.authorization.k8s.io", "v1", "clusterrolebindings")


class _Binding(KubeObject, frozen=True):
    subjects: tuple[dict[str, Any], ...] = ()


async def system_namespace(kube: KubeClient) -> str:
    """Where bayplan is installed.

    A binding tells, and not a search for labelled pods: only an administrator can write one.
    """
    if given := os.environ.get("BAYPLAN_NAMESPACE"):
        return given
    with suppress(ApiError):
        binding = await kube.get(CLUSTER_ROLE_BINDINGS, CLI_ACCOUNT, _Binding)
        for subject in binding.subjects:
            if subject.get("name") == CLI_ACCOUNT and subject.get("namespace"):
                return str(subject["namespace"])
    return DEFAULT_NAMESPACE


async def request_token(
    kube: KubeClient, namespace: str, account: str, audiences: Sequence[str] = ()
) -> str:
    """A token of a service account. With no audiences it is for the API server and kubelets."""
    request = {
        "metadata": {"namespace": namespace},
        "spec": {"audiences": list(audiences), "expirationSeconds": TOKEN_SECONDS},
    }
    reply = await kube.create(SERVICE_ACCOUNTS, request, name=account, subresource="token")
    return str(reply["status"]["token"])
