"""Small workloads, and `bayplan plan` through the command line's own parser."""

import json
import logging
from contextlib import contextmanager
from unittest.mock import patch

import structlog
import yaml
from typer.testing import CliRunner

from bayplan.cli.main import app


def invoke(*arguments, stdin=None):
    no_cluster = {"KUBECONFIG": None, "HOME": "/nonexistent", "KUBERNETES_SERVICE_HOST": None}
    runner = CliRunner(env=no_cluster)
    with _own_logging():
        return runner.invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


@contextmanager
def _own_logging():
    """A command logs to the runner's stream, which is closed afterwards. Later tests must not."""
    before, configure, root = structlog.get_config(), structlog.configure, logging.getLogger()

    def uncached(**settings):
        configure(**settings | {"cache_logger_on_first_use": False})

    level = root.level
    with patch.object(structlog, "configure", uncached), patch.object(root, "handlers", []):
        try:
            yield
        finally:
            configure(**before)
            root.setLevel(level)


def bayplan(*arguments, stdin=None):
    done = invoke(*arguments, stdin=stdin)
    assert done.exit_code == 0, done.output
    return done.stdout


def planned(manifests, *options, sysroot="example"):
    text = manifests if isinstance(manifests, str | bytes) else yaml.safe_dump_all(manifests)
    output = bayplan("plan", "-f", "-", "--sysroot", sysroot, "-o", "json", *options, stdin=text)
    return {pod["name"]: pod for pod in json.loads(output)["pods"]}


def cpus(pods):
    return {name: pod["containers"][-1]["cpus"] for name, pod in pods.items()}


def pod(name="p", cpu=1, limits=None, claims=(), **spec):
    resources = {"limits": {"cpu": cpu, "memory": "1Gi", **(limits or {})}, "claims": list(claims)}
    spec = {"containers": [{"name": "main", "resources": resources}], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def workload(kind, **spec):
    spec["template"] = {"spec": pod()["spec"]}
    spec = {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec
    return {"kind": kind, "metadata": {"name": "w"}, "spec": spec}


def replicated(count, one):
    """A Deployment of the Pod `one`, under its name."""
    spec = {"replicas": count, "template": {"spec": one["spec"]}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": one["metadata"],
        "spec": spec,
    }


def request(name, class_name, count=1, **capacity):
    amounts = {"capacity": {"requests": capacity}} if capacity else {}
    return {"name": name, "exactly": {"deviceClassName": class_name, "count": count, **amounts}}


def claim_template(name, *requests, constraints=()):
    spec = {"devices": {"requests": list(requests), "constraints": list(constraints)}}
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": spec}}


def claiming(name, template, cpu=1, **spec):
    entries = [{"name": "own", "resourceClaimTemplateName": template}]
    return pod(name, cpu, claims=[{"name": "own"}], resourceClaims=entries, **spec)
