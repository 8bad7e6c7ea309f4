"""The demo, from each way of installing bayplan. It exits 2 unless the pods get their hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import Options
from testkit.sandbox import one_at_a_time, require_sandbox

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--system-certs", "--quiet"]
PINNED = ["--constraint", ROOT / "requirements.txt"]


def from_wheel(folder, python=sys.executable):
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT)
    run([*UV, "venv", "--python", python, folder / "venv"])
    (wheel,) = folder.glob("*.whl")
    run([*UV, "pip", "install", "--compile-bytecode", "--python", folder / "venv", *PINNED, wheel])


def on_condas_python_3_14(folder):
    """It is built for an old libc, so it lacks parts of `os`."""
    from_wheel(folder, toolchain.program("python3.14"))


def from_git(folder):
    run([sys.executable, "-m", "venv", folder / "venv"])
    run([folder / "venv/bin/pip", "install", f"git+file://{ROOT}"])


@pytest.fixture(
    params=[
        from_wheel,
        pytest.param(from_git, marks=pytest.mark.slow),
        pytest.param(on_condas_python_3_14, marks=pytest.mark.slow),
    ]
)
def installed(request, tmp_path):
    require_sandbox()
    request.param(tmp_path)
    boot.fetch_programs(Options(), print)
    with one_at_a_time():
        yield tmp_path / "venv/bin/bayplan"


def test_three_pods_get_their_hardware(installed):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shown = run([installed, "sandbox", "demo"], cwd="/", env=environment)
    assert re.search(r"^  c\S+ .* 10, +229 .* /dev/fuse$", shown, re.MULTILINE)
    assert re.search(r"^  c\S+ .* 10, +200 .* /dev/net/tun$", shown, re.MULTILINE)
    status = shown.partition("$ bayplan status")[2]
    assert all(pod in status for pod in ("plugin-pod", "claim-pod", "pinned-pod"))
    assert "sandbox up" in status


@pytest.mark.skipif(sys.platform != "linux", reason="it shows an example machine instead")
def test_without_root_it_shows_this_machine_and_says_what_root_adds():
    # In a user namespace with no mapping, root is nobody but can still read its own files.
    unprivileged = ["unshare", "--user"] if os.geteuid() == 0 else []
    command = [*unprivileged, sys.executable, "-m", "bayplan.cli", "sandbox", "demo"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in ("$ bayplan topology", "example.com/fuse", "pinned-pod", "As root on Linux"):
        assert expected in shown
