"""A program that follows the released manual keeps working, or the changelog says what to do."""

import os
import re
import subprocess
import sys
from importlib import import_module

import pytest

from bayplan.sandbox import toolchain
from bayplan.sandbox.options import SERVICES
from testkit.release import ROOT, released_python_path, released_tree

PAGE = ROOT / "docs/reference/python-api.md"


def test_every_listed_name_can_be_imported():
    rows = re.findall(r"^\| `(bayplan\.[\w.]+)` \|(.*)", PAGE.read_text(), re.M)
    listed = [(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)]
    assert len(listed) > 50
    assert [each for each in listed if not hasattr(import_module(each[0]), each[1])] == []


@pytest.mark.parametrize("service", SERVICES)
def test_no_flag_is_gone_without_an_upgrade_step(service):
    def flags(**environment):
        command = [sys.executable, "-P", "-m", "bayplan.common.launch", service, "--help"]
        usage = subprocess.check_output(command, env=os.environ | environment, text=True)
        return set(re.findall(r"^  (--[\w-]+)", usage, re.M))

    upgrading = (ROOT / "CHANGELOG.md").read_text().partition("### Upgrading")[2]
    assert "--node-name" in (released := flags(PYTHONPATH=released_python_path()))
    assert released - flags() - set(re.findall(r"`(--[\w-]+)", upgrading)) == set()


def test_no_protobuf_has_a_breaking_change():
    against = ["--against", released_tree() / "protos"]
    done = subprocess.run(
        [toolchain.program("buf"), "breaking", ROOT / "protos", *against],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
