"""Where Kubernetes comes from, and what is said before a long build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import SandboxError

NEWEST = toolchain.NEWEST_KUBERNETES
PROGRAMS = "kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl"


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    """With an empty cache, and nothing else on PATH."""
    monkeypatch.setenv("BAYPLAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))

    def put(names, script):
        for name in names.split():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return put


def test_a_release_on_path_is_not_built(put_on_path, tmp_path):
    put_on_path(PROGRAMS, f"echo Kubernetes v{NEWEST}")
    assert toolchain.program("kubelet", kubernetes=NEWEST) == tmp_path / "kubelet"


def test_another_release_on_path_will_not_do(put_on_path):
    put_on_path(PROGRAMS, f"echo Kubernetes v{NEWEST}0")
    put_on_path("go", '[ "$1" = version ] && echo go1.26 || { echo no modules here; exit 1; }')
    with pytest.raises(SandboxError, match="no modules here") as failure:
        toolchain.program("kubelet", kubernetes=NEWEST)
    assert "conda" not in str(failure.value).replace(os.environ["PATH"], "")


@pytest.mark.parametrize("name", ["jaeger", "containerd"])
def test_any_other_build_is_announced(put_on_path, name):
    put_on_path("go", '[ "$1" = version ] && echo go1.26 || { echo no modules here; exit 1; }')
    said = []
    with pytest.raises(SandboxError, match="no modules here"):
        toolchain.program(name, containerd="2", progress=said.append)
    assert said[-1].startswith(f"Building {name} v")


def test_pytest_says_before_any_test_what_it_must_build(put_on_path, tmp_path):
    put_on_path("go", '[ "$1" = version ] && echo go1.26 || { echo no modules here; exit 1; }')
    (tmp_path / "conftest.py").write_text("from testkit.fixtures import *\n")
    (tmp_path / "test_it.py").write_text("def test_plain(): pass\ndef test_api(api_server): pass\n")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}

    def pytest_says(*arguments):
        command = [sys.executable, "-m", "pytest", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return (done.stdout + done.stderr).decode()

    said = pytest_says()
    assert f"Building Kubernetes {NEWEST} with Go. It takes about" in said
    assert "no modules here" in said
    assert "passed" not in said
    assert "1 passed" in pytest_says("-k", "plain")
