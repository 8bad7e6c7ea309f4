"""Writes deploy/chart/generated from the kustomize bases and components. `make chart` runs it.

Each base and component becomes a part: the `objects` that it adds, and its `edits` to objects that
were there before. The chart's templates put the chosen parts together, so nothing is written twice.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import SERVICES

DEPLOY = Path(__file__).parents[1] / "deploy"
HEADER = "# Written by `make chart` from deploy/{}. Edit that, not this.\n"
BASES = tuple(f"base/{name}" for name in ("common", *SERVICES))
BUILDS_ON = {
    "redis": ("redis-client",),
    "openshift": ("redis", "jaeger"),
}
# The chart takes k0s's part for any folder of kubelet's, and puts the folder in.
NOT_IN_THE_CHART = ("kubelet-dir", "microk8s")
NOT_PRUNED = ("kustomize.toolkit.fluxcd.io/prune", "argocd.argoproj.io/sync-options")
NAME_HASH = re.compile(r"(bayplan-[a-z-]+)-[bcdfghkmt24-9]{10}\b")

Objects = dict[str, Any]
"""By KIND/NAME."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@cache
def render(bases: tuple[str, ...], components: tuple[str, ...] = ()) -> Objects:
    with tempfile.TemporaryDirectory() as folder:
        deploy = os.path.relpath(DEPLOY, os.path.realpath(folder))
        overlay = {
            "resources": [f"{deploy}/{base}" for base in bases],
            "components": [f"{deploy}/components/{name}" for name in components],
        }
        Path(folder, "kustomization.yaml").write_text(json.dumps(overlay))
        text = run([toolchain.program("kustomize"), "build", folder])
    objects = {}
    for each in yaml.load_all(NAME_HASH.sub(r"\1", text), yaml.CSafeLoader):
        # Images are the chart's own business, and `make push` must not outdate these files.
        if pod := each.get("spec", {}).get("template"):
            for container in [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]:
                if ours := re.search(r"bayplan-[a-z-]+(?=[:@][^/]*$)", container["image"]):
                    container["image"] = ours[0]
        # The chart's hooks clean up, so its services may be pruned.
        annotations = each["metadata"].get("annotations", {})
        for key in NOT_PRUNED:
            annotations.pop(key, None)
        if not annotations:
            each["metadata"].pop("annotations", None)
        objects[f"{each['kind']}/{each['metadata']['name']}"] = each
    # Helm keeps its record of a release in the namespace, so a chart cannot own it.
    objects.pop("Namespace/bayplan-system", None)
    return objects


def edits(before: Objects, after: Objects, at: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Each sets one `key` of the map `at` a path: to a `value`, to nothing or to an edited list."""
    for key in sorted(before.keys() | after.keys()):
        old, new, place = before.get(key), after.get(key), {"at": list(at), "key": key}
        if old == new:
            continue
        if key == "containers":
            yield from edits(old[0], new[0], [*at, key])
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from edits(old, new, [*at, key])
        elif isinstance(new, list) and key != "command":
            added = [item for item in new if item not in (old or [])]
            removed = [item for item in old or [] if item not in new]
            if added or removed:
                yield place | {"add": added, "remove": removed}
        else:
            yield place if new is None else place | {"value": new}


def part(folder: str) -> str:
    before: Objects = {}
    if folder in BASES:
        after = render((folder,))
    else:
        name = folder.removeprefix("components/")
        earlier = BUILDS_ON.get(name, ())
        # The redis component brings redis-client with it.
        chosen = (name,) if name == "redis" else (*earlier, name)
        before, after = render(BASES, earlier), render(BASES, chosen)
    changed = {key: list(edits(before[key], after[key])) for key in before}
    content = {
        "objects": {key: each for key, each in after.items() if key not in before},
        "edits": {key: each for key, each in changed.items() if each},
    }
    return HEADER.format(folder) + yaml.dump(
        content, Dumper=_Dumper, default_flow_style=None, sort_keys=False, width=100
    )


def inventory_keys(schema: Objects) -> Objects:
    """What the chart checks of a value: the `keys` of a map, those `required`, and an `enum`.

    A resource also needs one of its `sources`. A list's items follow the rule for a single one.
    """
    rule: Objects = {}
    for form in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        rule |= inventory_keys(form)
    if "properties" in schema:
        rule["keys"] = {key: inventory_keys(each) for key, each in schema["properties"].items()}
    if "const" in schema:
        rule["enum"] = [schema["const"]]
    if "oneOf" in schema:
        rule["sources"] = [each["required"][0] for each in schema["oneOf"]]
    return rule | {key: schema[key] for key in ("required", "enum") if key in schema}


def write_parts(into: Path) -> None:
    components = {each.name for each in (DEPLOY / "components").iterdir()} - {*NOT_IN_THE_CHART}
    folders = [*BASES, *(f"components/{name}" for name in sorted(components))]
    render(BASES, ())
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        parts = list(threads.map(part, folders))
    into.mkdir(exist_ok=True)
    for outdated in into.iterdir():
        outdated.unlink()
    for folder, text in zip(folders, parts, strict=True):
        (into / f"{Path(folder).name}.yaml").write_text(text)
    schema = json.loads((DEPLOY.parent / "docs/inventory.schema.json").read_text())
    keys = yaml.dump(inventory_keys(schema), Dumper=_Dumper, default_flow_style=None, width=100)
    (into / "inventory-keys.yaml").write_text(HEADER.format("../docs/inventory.schema.json") + keys)


if __name__ == "__main__":
    write_parts(Path(sys.argv[1]) if sys.argv[1:] else DEPLOY / "chart/generated")
