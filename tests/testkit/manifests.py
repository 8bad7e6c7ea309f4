"""deploy/, rendered by the real kustomize, and edited as an operator would edit it."""

import json
import shutil
from pathlib import Path

import yaml

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run

DEPLOY = Path(__file__).parents[2] / "deploy"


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


def render(folder):
    """By kind and name."""
    text = run([toolchain.program("kustomize"), "build", folder])
    objects = yaml.load_all(text, yaml.CSafeLoader)
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_specs(objects):
    """By the name of the workload."""
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment", "Job")
    }
