"""Which pods may be removed, and how one is removed."""

from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import KubeObject, OwnerReference, Pod
from bayplan.common.kube.resources import PODS


class BlockedError(Exception):
    """The pod stays for now. The message tells an operator why."""


def controller_of(pod: Pod) -> OwnerReference:
    """What would replace the pod. Raises BlockedError if nothing would."""
    if pod.is_mirror:
        raise BlockedError("it is a static pod")
    if not pod.controller:
        raise BlockedError("it has no controller, so nothing would replace it")
    return pod.controller


async def request_eviction(client: KubeClient, pod: KubeObject, *, dry_run: bool = False) -> None:
    """Asks for this very pod's eviction. Raises ApiError: 429 while a budget forbids it."""
    namespace, name = pod.key
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
    }
    path = PODS.path(name, namespace=namespace, subresource="eviction")
    await client.request("POST", path, query={"dryRun": "All"} if dry_run else {}, body=eviction)


async def evict(client: KubeClient, pod: Pod, *, dry_run: bool = False) -> None:
    """Evicts within the pod's disruption budgets. Raises BlockedError or ApiError.

    An Eviction names no node, so only a service that acts as its node may make one. Any other asks
    in a dry run and then deletes the pod, which a policy can confine to the node's own.
    """
    must_delete = not (dry_run or client.credentials.node)
    try:
        await request_eviction(client, pod, dry_run=dry_run or must_delete)
        if must_delete:
            (namespace, name), same_pod = pod.key, {"uid": pod.metadata.uid}
            await client.delete(PODS, name, namespace=namespace, preconditions=same_pod)
    except ApiError as error:
        if error.status == 429:
            raise BlockedError("its PodDisruptionBudget does not allow it") from None
        if error.status == 403:
            raise BlockedError(f"bayplan lacks a right that its manifests give ({error})") from None
        raise
