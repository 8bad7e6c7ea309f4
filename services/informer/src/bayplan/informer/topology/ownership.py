"""Shares an object with other writers.

The lists in these objects are atomic to server-side apply, so an annotation records which entries
are ours. That is how an entry that we no longer want is told from somebody else's.
"""

from collections.abc import Collection, Iterable

from bayplan.common.kube.client import Json

WRITTEN_ANNOTATION = "bayplan.dev/written"
MANAGED_BY = {"app.kubernetes.io/managed-by": "bayplan"}


def noted(names: Iterable[str]) -> dict[str, str]:
    return {WRITTEN_ANNOTATION: ",".join(sorted(set(names)))}


def written_before(current: Json) -> set[str]:
    text = current.get("metadata", {}).get("annotations", {}).get(WRITTEN_ANNOTATION, "")
    return set(filter(None, text.split(",")))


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
