"""Shares an object with other writers.

The lists in these objects are atomic to server-side apply, so annotations record the names of our
entries and a digest of what we wrote. The names tell an entry that we no longer want from somebody
else's. The digests tell when somebody else has written over one of ours.
"""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta

import msgspec
import xxhash

from bayplan.common.kube.client import Json

FIELD_MANAGER = "bayplan-informer"
WRITTEN_ANNOTATION = "bayplan.dev/written"
DIGESTS_ANNOTATION = "bayplan.dev/written-digests"
OVERWRITTEN_ANNOTATION = "bayplan.dev/overwritten-by"
"""The last other writer of a NodeResourceTopology's CPU figures, and when: "NAME TIME"."""
RECENTLY = timedelta(minutes=10)
MANAGED_BY = {"app.kubernetes.io/managed-by": "bayplan"}


def noted(names: Iterable[str], entries: Iterable[object]) -> dict[str, str]:
    return {
        WRITTEN_ANNOTATION: ",".join(sorted(set(names))),
        DIGESTS_ANNOTATION: ",".join(sorted(map(_digest, entries))),
    }


def written_before(current: Json) -> set[str]:
    return set(filter(None, _annotations(current).get(WRITTEN_ANNOTATION, "").split(",")))


def is_as_written(current: Json, entry: object) -> bool:
    """Whether we wrote exactly this. A release that kept no digests is taken at its word."""
    annotations = _annotations(current)
    if DIGESTS_ANNOTATION not in annotations:
        return WRITTEN_ANNOTATION in annotations
    return _digest(entry) in annotations[DIGESTS_ANNOTATION].split(",")


def cpu_figures(zones: Iterable[Json]) -> list[Json]:
    """What every writer of a whole NodeResourceTopology sets, and one that only adds does not."""
    return [each for zone in zones for each in zone.get("resources", ()) if each["name"] == "cpu"]


def overwrite_note(topology: Json) -> dict[str, str]:
    """The annotation that remembers another writer, whose trace our next write would erase."""
    figures = cpu_figures(topology.get("zones", ()))
    if figures and not is_as_written(topology, figures):
        for entry in topology["metadata"].get("managedFields", ()):
            if entry.get("manager") != FIELD_MANAGER and "f:zones" in entry.get("fieldsV1", {}):
                return {OVERWRITTEN_ANNOTATION: f"{entry.get('manager')} {entry.get('time')}"}
    return {}


def other_writers(topology: Json) -> list[str]:
    """The field managers that have lately replaced the figures of a NodeResourceTopology."""
    notes = [
        each.get(OVERWRITTEN_ANNOTATION, "")
        for each in (_annotations(topology), overwrite_note(topology))
    ]
    since = (datetime.now(UTC) - RECENTLY).strftime("%Y-%m-%dT%H:%M:%SZ")
    writes = (note.rpartition(" ") for note in notes)
    return sorted({manager for manager, _, time in writes if manager and time >= since})


def _annotations(found: Json) -> dict[str, str]:
    return found.get("metadata", {}).get("annotations") or {}


def _digest(entry: object) -> str:
    return xxhash.xxh32_hexdigest(msgspec.json.encode(entry, order="sorted"))


def merge_metadata(
    current: Json, wanted: Json, *, labels: Collection[str] = (), annotations: Collection[str] = ()
) -> Json:
    """The named labels and annotations are ours, and go when they are no longer wanted."""
    merged: Json = dict(current.get("metadata") or {"labels": MANAGED_BY})
    ours = wanted["metadata"]
    for part, names in (("labels", labels), ("annotations", annotations)):
        theirs = {name: value for name, value in merged.pop(part, {}).items() if name not in names}
        if values := theirs | ours.get(part, {}):
            merged[part] = values
    (node,), owners = ours["ownerReferences"], merged.get("ownerReferences", [])
    if not any(owner["uid"] == node["uid"] for owner in owners):
        owners = [owner for owner in owners if owner["kind"] != "Node"]
        # An object can have only one controller.
        controls = not any(owner.get("controller") for owner in owners)
        merged["ownerReferences"] = [*owners, node | {"controller": controls}]
    return merged | {"name": ours["name"]}
