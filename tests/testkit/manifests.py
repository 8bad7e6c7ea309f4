"""deploy/, rendered by the real kustomize, and edited as an operator would edit it."""

import json
import os
import re
import shutil
from pathlib import Path

import yaml

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run

DEPLOY = Path(__file__).parents[2] / "deploy"
NAME_HASH = re.compile(r"-[0-9a-hkmt]{10}$")
"""As kustomize or the chart adds it."""


def copy_of_deploy(into):
    return Path(shutil.copytree(DEPLOY, into / "deploy"))


def write_overlay(deploy, name, *, resources, components=(), **fields):
    """`resources` are folders of `deploy`, and `components` are names of its components."""
    folder = deploy / "overlays" / name
    folder.mkdir(exist_ok=True)
    overlay = {
        "resources": [f"../../{resource}" for resource in resources],
        "components": [f"../../components/{component}" for component in components],
        **fields,
    }
    (folder / "kustomization.yaml").write_text(json.dumps(overlay))
    return folder


def by_kind_and_name(text):
    """A Job is under its name without the hash."""
    found = {}
    for each in filter(None, yaml.load_all(text, yaml.CSafeLoader)):
        kind, name = each["kind"], each["metadata"]["name"]
        name = NAME_HASH.sub("", name) if kind == "Job" else name
        assert (kind, name) not in found
        found[kind, name] = each
    return found


def render(folder):
    return by_kind_and_name(run([toolchain.program("kustomize"), "build", folder]))


def images_of(objects):
    """By the name of the workload."""
    return {name: spec["containers"][0]["image"] for name, spec in pod_specs(objects).items()}


def pod_specs(objects):
    """By the name of the workload."""
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment", "Job")
    }


def helm(*arguments, kubeconfig=os.devnull):
    return run([toolchain.program("helm"), f"--kubeconfig={kubeconfig}", *arguments])
