"""Runs this checkout in a sandbox's pod, which spares a test the building of an image."""

import sys
from pathlib import Path

from bayplan.sandbox.options import API_PORT, IMAGE, NODE_ADDRESS

ROOT = Path(__file__).parents[2]


def mount_python(spec):
    """Gives the pod's containers the host's interpreter, and this checkout."""
    folders = ["/lib", "/lib64", "/usr", sys.base_prefix, sys.prefix, str(ROOT)]
    for number, folder in enumerate(dict.fromkeys(folders)):
        name = f"host-{number}"
        spec.setdefault("volumes", []).append({"name": name, "hostPath": {"path": folder}})
        mount = {"name": name, "mountPath": folder, "readOnly": True}
        for container in [*spec["containers"], *spec.get("initContainers", ())]:
            container.setdefault("volumeMounts", []).append(mount)


def run_from_checkout(spec, service):
    """Edits a service's shipped pod. Its security context, mounts and rights stay as they are."""
    [container] = spec["containers"]
    container["image"] = IMAGE
    container["command"] = [sys.executable, "-m", "bayplan.common.launch", service]
    # There is no kube-proxy to lead to the API server.
    server = {"HOST": NODE_ADDRESS, "PORT": str(API_PORT)}
    container["env"] += [
        {"name": f"KUBERNETES_SERVICE_{name}", "value": value} for name, value in server.items()
    ]
    for sidecar in spec.get("initContainers", ()):
        sidecar["image"], sidecar["command"][0] = IMAGE, sys.executable
    mount_python(spec)
