"""Which pods may be removed, and the default way to remove one."""

from typing import Protocol

from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import OwnerReference, Pod
from bayplan.common.kube.resources import PODS


class BlockedError(Exception):
    """The pod stays for now. The message tells an operator why."""


class NoRightError(BlockedError):
    """The opt-in right to evict is not installed."""


def controller_of(pod: Pod) -> OwnerReference:
    """What would replace the pod. Raises BlockedError if nothing would."""
    if pod.is_mirror:
        raise BlockedError("it is a static pod")
    for owner in pod.metadata.owner_references:
        if owner.controller:
            return owner
    raise BlockedError("it has no controller, so nothing would replace it")


class Remover(Protocol):
    """Both methods raise BlockedError or ApiError."""

    async def check(self, pod: Pod) -> None:
        """Changes nothing. It is asked again and again while the pod stays."""

    async def remove(self, pod: Pod) -> None: ...


class PodDeleter:
    """Asks the Eviction API in a dry run, which applies disruption budgets, and then deletes.

    An Eviction does not name a node, so no admission policy could confine the right to make a real
    one. A deletion can be confined to the node's own pods.
    """

    def __init__(self, client: KubeClient) -> None:
        self._client = client

    async def check(self, pod: Pod) -> None:
        namespace, name = pod.key
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
        }
        path = PODS.path(name, namespace=namespace, subresource="eviction")
        try:
            await self._client.request("POST", path, query={"dryRun": "All"}, body=eviction)
        except ApiError as error:
            if error.status == 429:
                raise BlockedError("its PodDisruptionBudget does not allow it") from None
            if error.status == 403:
                raise NoRightError(
                    f"bayplan lacks the right; install its eviction component ({error})"
                ) from None
            raise

    async def remove(self, pod: Pod) -> None:
        namespace, name = pod.key
        same_pod = {"uid": pod.metadata.uid}
        await self._client.delete(PODS, name, namespace=namespace, preconditions=same_pod)
