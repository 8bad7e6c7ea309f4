"""A program written against the release keeps working."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bayplan.sandbox import toolchain
from bayplan.sandbox.options import SERVICES
from testkit.release import ROOT, released_python_path, released_tree

PAGE = ROOT / "docs/reference/python-api.md"
LISTED = {
    module: re.findall(r"`(\w+)`", names)
    for module, names in re.findall(r"^\| `(bayplan\.[\w.]+)` \|(.*)", PAGE.read_text(), re.M)
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def python(*arguments, released, stdin=""):
    environment = os.environ | ({"PYTHONPATH": released_python_path()} if released else {})
    command = [sys.executable, "-P", *arguments]
    return subprocess.check_output(command, input=stdin, env=environment, text=True)


def signatures(*, released):
    script = Path(__file__).with_name("signatures.py")
    return json.loads(python(script, released=released, stdin=json.dumps(LISTED)))


def exported(tree):
    for file in tree.glob("*/*/src/bayplan/**/*.py"):
        module = ".".join(str(file).rpartition("/src/")[2].removesuffix(".py").split("/"))
        if found := re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.M | re.S):
            yield from ((module.removesuffix(".__init__"), n) for n in ast.literal_eval(found[1]))


def breaks(old, new):
    """Why a call that suited `old` might not suit `new`."""
    if old["async"] != new["async"]:
        yield "it is awaited differently"
    before, after = ({each["name"]: each for each in side["parameters"]} for side in (old, new))
    order = [name for name, each in after.items() if each["kind"] in POSITIONAL]
    for position, (name, each) in enumerate(before.items()):
        if name not in after:
            yield f"{name} is gone"
        elif each["kind"] in POSITIONAL and order[position : position + 1] != [name]:
            yield f"{name} has moved"
    for name, each in after.items():
        was_required = before.get(name, {}).get("required")
        if each["required"] and not was_required and not each["kind"].startswith("VAR_"):
            yield f"{name} is now required"


@pytest.mark.parametrize("released", [True, False], ids=["released", "this checkout"])
def test_every_exported_name_is_listed(released):
    names = set(exported(released_tree() if released else ROOT))
    assert len(names) > 50
    assert {(m, name) for m, name in names if name not in LISTED.get(m, ())} == set()


def test_every_listed_name_can_be_used_as_it_was_released():
    old, new = signatures(released=True), signatures(released=False)
    assert old != new, "the release's source was not the one imported"
    listed = {f"{module}.{name}" for module, names in LISTED.items() for name in names}
    assert (listed | old.keys()) - new.keys() == set()
    del old["bayplan.dra_driver.NodeServer"]  # Its parameters were never public; its members are.
    assert [f"{name}: {why}" for name in old for why in breaks(old[name], new[name])] == []


def test_the_check_of_signatures_finds_each_kind_of_break():
    def signature(*names):
        kind = "POSITIONAL_OR_KEYWORD"
        described = [{"name": n[0], "kind": kind, "required": len(n) == 1} for n in names]
        return {"async": False, "parameters": described}

    old = signature("a", "b=", "c=")
    assert list(breaks(old, signature("a", "b=", "c=", "d="))) == []
    assert list(breaks(old, signature("b", "a"))) == [
        *("a has moved", "b has moved", "c is gone", "b is now required")
    ]


@pytest.mark.parametrize("service", SERVICES)
def test_no_flag_is_gone(service):
    def flags(released):
        usage = python("-m", "bayplan.common.launch", service, "--help", released=released)
        return set(re.findall(r"^  (--[\w-]+)", usage, re.M))

    assert "--node-name" in (released := flags(True))
    assert released - flags(False) == set()


def test_no_protobuf_has_a_breaking_change():
    against = ["--against", released_tree() / "protos"]
    done = subprocess.run(
        [toolchain.program("buf"), "breaking", ROOT / "protos", *against],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
