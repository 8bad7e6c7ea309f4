"""Makes kubelet sync a pod now, and not at its next periodic sync, 60 to 90 s after the last.

A sync retries whatever kept the pod from starting, and refreshes its ConfigMap volumes. Kubelet has
no call for that, but it syncs a pod whose annotations change. The status subresource can change
them and cannot change the spec, so it is the least right that will do.
"""

from datetime import UTC, datetime

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import Key
from bayplan.common.kube.resources import PODS

ANNOTATION = "bayplan.dev/sync-requested"


async def request_sync(kube: KubeClient, pod: Key) -> None:
    """Sets an annotation on the pod to the time. Raises ApiError."""
    body = {"metadata": {"annotations": {ANNOTATION: datetime.now(UTC).isoformat()}}}
    await kube.patch(PODS, pod.name, body, namespace=pod.namespace, subresource="status")
