"""The `bayplan` command as an operator runs it: outside the sandbox, with only a kubeconfig."""

import os
import subprocess
import sys

from bayplan.sandbox import services
from bayplan.sandbox.options import NAMESPACE
from testkit.sandbox import pod


def laptop_command(node, *arguments, kubeconfig=None, namespace=""):
    variables = [f"PATH={os.environ['PATH']}", "LANG=C.UTF-8", f"HOME={node.inventory.parent}"]
    variables += [f"BAYPLAN_NAMESPACE={namespace}"] * bool(namespace)
    cluster = f"--kubeconfig={kubeconfig or node.kubeconfig}"
    return ["env", "-i", *variables, sys.executable, "-m", "bayplan.cli", *arguments, cluster]


def on_laptop(node, *arguments, **where):
    return subprocess.run(laptop_command(node, *arguments, **where), capture_output=True, text=True)


def publish_service(node, service, namespace=NAMESPACE):
    """Gives the command a pod to forward to. It reaches the process, being on the same network."""
    name = f"bayplan-{service}"
    port = {"bayplan.dev/metrics-port": str(services.http_port(node, service))}
    front = pod(service, annotations=port, hostNetwork=True, serviceAccountName=name)
    front["metadata"] |= {"namespace": namespace, "labels": {"app.kubernetes.io/name": name}}
    node.run_pod(front)
