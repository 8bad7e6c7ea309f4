"""The command as bash calls it at a Tab."""

import subprocess
import sys
import uuid

import pytest

from testkit.sandbox import pod


@pytest.fixture(scope="module")
def namespace(api_server):
    name = f"tab-{uuid.uuid4().hex[:8]}"
    manifests = [pod("trainer"), pod("web")]
    for manifest in manifests:
        manifest["metadata"]["namespace"] = name
    api_server.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}])
    api_server.apply(manifests)
    return name


def completions(line):
    variables = {
        "_BAYPLAN_COMPLETE": "complete_bash",
        "COMP_WORDS": f"bayplan {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    script = "from bayplan.cli.main import app; app(prog_name='bayplan')"
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert not done.stderr
    return done.stdout.split()


def test_commands_pods_and_namespaces_complete(api_server, namespace):
    cluster = f"--kubeconfig {api_server.kubeconfig}"
    assert completions("expl") == ["explain"]
    assert completions(f"explain {cluster} -n {namespace} tr") == ["trainer"]
    assert completions(f"status {cluster} -n {namespace[:-1]}") == [namespace]


def test_without_a_cluster_it_offers_nothing(tmp_path):
    assert completions(f"status --kubeconfig {tmp_path}/absent n") == []
