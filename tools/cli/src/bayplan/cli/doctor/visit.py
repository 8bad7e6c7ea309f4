"""Gets a node's own facts from afar, by running an installed service's image there once.

The pod sees the node's files read-only, and reaches the runtime's socket. It has no token, and
hands its answer back as its termination message.
"""

import asyncio
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from bayplan.cli.doctor.host import TOLERATION
from bayplan.cli.nodes.installation import NAME_LABEL, ServicePod
from bayplan.common.errors import CommandError
from bayplan.common.inspection.host import HostFacts, HostPaths
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import PODS

DEADLINE_SECONDS = 120
POLL_SECONDS = 0.5
_ROOT = "/bayplan-host"
_INHERITED = ("serviceAccountName", "imagePullSecrets", "securityContext", "priorityClassName")


async def visit(kube: KubeClient, beside: ServicePod, host: HostPaths) -> HostFacts:
    """Raises ApiError or CommandError. The pod is deleted whatever happens."""
    namespace = beside.metadata.namespace
    name = (await kube.create(PODS, visiting_pod(beside, host)))["metadata"]["name"]
    try:
        ended = await _termination(kube, namespace, name)
    finally:
        with suppress(ApiError):
            await kube.delete(PODS, name, namespace=namespace)
    message = ended.get("message", "").replace(f"{_ROOT}/", "/")
    try:
        return msgspec.json.decode(message, type=HostFacts)
    except msgspec.DecodeError:
        last_line = message.strip().rpartition("\n")[2] or ended.get("reason")
        raise CommandError(f"its pod exited {ended.get('exitCode')}: {last_line}") from None


def visiting_pod(beside: ServicePod, host: HostPaths) -> Json:
    metadata, container = beside.metadata, beside.container
    kubelet_dir = host.kubelet_dir
    # Each service mounts this folder from the node's real path, wherever it sees it itself.
    for volume in beside.spec.get("volumes", ()) if kubelet_dir == HostPaths().kubelet_dir else ():
        if (path := Path(volume.get("hostPath", {}).get("path", ""))).name == "pod-resources":
            kubelet_dir = path.parent
    paths = asdict(replace(host, sysroot=Path("/"), kubelet_dir=kubelet_dir))
    flags = [f"--{name.replace('_', '-')}={_ROOT}{path}" for name, path in paths.items() if path]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata.name, "uid": metadata.uid}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": "bayplan-doctor-",
            "namespace": metadata.namespace,
            "labels": {NAME_LABEL: "bayplan-doctor"},
            "annotations": {TOLERATION: "true"},
            # If this command is killed, the pod goes when the service's does.
            "ownerReferences": [owner],
        },
        "spec": {
            **{name: beside.spec[name] for name in _INHERITED if name in beside.spec},
            "nodeName": beside.node,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "hostNetwork": True,  # The node may have no pod network yet.
            "tolerations": [{"operator": "Exists"}],
            "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
            "containers": [
                {
                    "name": "main",
                    "image": container["image"],
                    "imagePullPolicy": "IfNotPresent",
                    **({"command": container["command"]} if "command" in container else {}),
                    "args": ["examine-host", "--output=/dev/termination-log", *flags],
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "resources": {"requests": {"cpu": "0", "memory": "0"}},
                    "securityContext": {
                        "allowPrivilegeEscalation": False,
                        "capabilities": {"drop": ["ALL"]},
                        "readOnlyRootFilesystem": True,
                    },
                    "volumeMounts": [
                        {
                            "name": "host",
                            "mountPath": _ROOT,
                            "readOnly": True,
                            "recursiveReadOnly": "IfPossible",
                        }
                    ],
                }
            ],
        },
    }


async def _termination(kube: KubeClient, namespace: str, name: str) -> Json:
    waiting: Json = {}
    with suppress(TimeoutError):
        async with asyncio.timeout(DEADLINE_SECONDS):
            while True:
                pod = await kube.get(PODS, name, ServicePod, namespace=namespace)
                state = pod.container_status.get("state", {})
                if "terminated" in state:
                    return dict(state["terminated"])
                waiting = state.get("waiting") or pod.status
                if pod.status.get("phase") == "Failed":
                    break
                await asyncio.sleep(POLL_SECONDS)
    cause = waiting.get("message") or waiting.get("reason") or "kubelet has not taken it up"
    raise CommandError(f"its pod did not run: {cause}")
