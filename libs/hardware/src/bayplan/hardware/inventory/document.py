"""The inventory file: which resources a node offers, and how the ORM places pods."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bayplan.common.documents import Value, parse_values, read_content
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.binding import bind, fields_of, mapping, problem, refuse_unknown
from bayplan.hardware.inventory.limits import refuse_too_many
from bayplan.hardware.inventory.placement import PlacementConfig
from bayplan.hardware.inventory.resource import Resource, ResourceKeys, Selector, selects
from bayplan.hardware.source import BUILT_IN, find_source, source_names

MAX_RESOURCES = 1000
_KEYS_OF_A_GROUP = {"name", "expose", "together", "nodeSelector", "deviceClass", "extendedResource"}


@dataclass(frozen=True)
class Override:
    """Placement settings for the nodes that a selector matches."""

    node_selector: Selector
    changes: Mapping[str, object]


@dataclass(frozen=True)
class Inventory:
    """The operator's file, parsed and checked."""

    resources: tuple[Resource, ...] = ()
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    overrides: tuple[Override, ...] = ()

    @property
    def label_keys(self) -> frozenset[str]:
        """The node labels that make a difference."""
        parts: list[Resource | Override] = [*self.resources, *self.overrides]
        return frozenset(key for part in parts for key in part.node_selector)

    def for_node(self, labels: Mapping[str, str]) -> "Inventory":
        """What applies to a node with these labels. Later overrides win. Raises ConfigError."""
        placement = vars(self.placement).copy()
        for override in self.overrides:
            if selects(override.node_selector, labels):
                placement.update(override.changes)
        resources = [each for each in self.resources if selects(each.node_selector, labels)]
        refuse_duplicates(resources, by_selector=False)
        return Inventory(tuple(resources), PlacementConfig(**placement))


@dataclass(frozen=True, kw_only=True)
class _Document:
    api_version: Literal["bayplan.dev/v1alpha1"]
    kind: Literal["Inventory"]
    metadata: Value | None = None
    placement: Value | None = None
    resources: tuple[Value, ...] = ()


@dataclass(frozen=True)
class _NoSource:
    """The source of a resource with `together`, whose devices are those of its members."""

    def scan(self, host: object) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class _Selected:
    node_selector: Selector


def load_inventory(path: Path) -> Inventory:
    """Raises ConfigError."""
    return parse_inventory(one_document(path))


def one_document(path: Path) -> Value:
    return document_in(read_content(path), path)


def document_in(content: bytes, path: Path) -> Value:
    documents = parse_values(content, str(path))
    if not documents:
        raise ConfigError(
            f"{path} is empty; start it with 'apiVersion: bayplan.dev/v1alpha1' "
            "and 'kind: Inventory'"
        )
    if len(documents) > 1:
        raise documents[1].error("a second document; put every resource in the first")
    return documents[0]


def parse_inventory(value: Value, *, resources: bool = True) -> Inventory:
    """Raises ConfigError. Without `resources`, no source needs to be installed."""
    if isinstance(value.content, dict):
        value = _without(value, "$schema")
    document = bind(value, _Document)
    if len(document.resources) > MAX_RESOURCES:
        raise document.resources[MAX_RESOURCES].error(
            f"more than {MAX_RESOURCES:,} resources; list several devices under one name"
        )
    listed = [
        _resource(each, f"resources[{number}]")
        for number, each in enumerate(document.resources if resources else ())
    ]
    refuse_duplicates(listed, by_selector=True)
    refuse_too_many(listed)
    _refuse_bad_members(listed)
    if not document.placement:
        return Inventory(tuple(listed))
    overrides = mapping(document.placement, "placement").get("overrides")
    return Inventory(
        tuple(listed),
        bind(_without(document.placement, "overrides"), PlacementConfig, "placement"),
        _overrides(overrides) if overrides and not overrides.is_null else (),
    )


def refuse_duplicates(resources: Sequence[Resource], *, by_selector: bool) -> None:
    """One name may serve several kinds of node, if no node matches two of the selectors."""
    seen: dict[str, list[Resource]] = {}
    for resource, name in ((each, named.name) for each in resources for named in each.names):
        for earlier in seen.setdefault(name, []):
            if not by_selector or not _exclusive(earlier.node_selector, resource.node_selector):
                raise ConfigError(
                    f"{resource.place}: duplicate name: {name} is also defined at "
                    f"{earlier.place}; rename one, or give them disjoint nodeSelectors"
                )
        seen[name].append(resource)


def _refuse_bad_members(resources: Sequence[Resource]) -> None:
    offered = {each.name for each in resources if each.expose == "dra" and not each.together}
    cards = {share.name: each.name for each in resources for share in each.names[1:]}
    for resource in resources:
        for name in (name for name in resource.together if name not in offered):
            why = "must be the name of a resource in this file that has a source and expose: dra"
            if name in cards:
                why = f"is a share, and a group takes whole devices; name {cards[name]}"
            raise ConfigError(f"{resource.place}: together: {name} {why}")


def _exclusive(one: Selector, other: Selector) -> bool:
    return any(
        "*" not in one[key] + other[key] and set(one[key]).isdisjoint(other[key])
        for key in one.keys() & other.keys()
    )


def _resource(value: Value, path: str) -> Resource:
    common = fields_of(ResourceKeys)
    others = {key: item for key, item in mapping(value, path).items() if key not in common}
    if others.keys() - set(BUILT_IN):
        refuse_unknown(others, [*common, *source_names()], path)
    try:
        sources = {key: kind for key in others if (kind := find_source(key))}
    except ValueError as error:
        raise problem(value, path, str(error)) from None
    own = mapping(_without(value, *others), path)
    if "network" in own and own["network"].is_null:  # Like a source, it needs no keys of its own.
        own["network"] = dataclasses.replace(own["network"], content={})
    keys = bind(dataclasses.replace(value, content=own), ResourceKeys, path)
    if keys.together:
        if extra := sorted(mapping(value, path).keys() - _KEYS_OF_A_GROUP):
            raise problem(value, path, f"with together, {extra[0]} belongs on the members")
        return Resource(**vars(keys), source=_NoSource(), place=value.place)
    if not sources:
        raise problem(value, path, f"{keys.name} needs a source; add one of {', '.join(BUILT_IN)}")
    if len(sources) > 1:
        raise problem(value, path, f"keep only one source out of {' and '.join(sources)}")
    [(key, kind)] = sources.items()
    source = bind(others[key], kind, f"{path}.{key}")
    if getattr(source, "changes_the_host", False) and keys.expose != "dra":
        raise problem(value, path, "vfs and bind need expose: dra, since the DRA driver does them")
    if keys.network and getattr(source, "bind", "") == "vfio-pci":
        raise problem(value, path, "a function on vfio-pci has no interface; remove network")
    return Resource(**vars(keys), source=source, place=value.place)


def _overrides(listed: Value) -> tuple[Override, ...]:
    overrides = []
    for number, value in enumerate(
        listed.content if isinstance(listed.content, list) else [listed]
    ):
        path = f"placement.overrides[{number}]"
        given = mapping(value, path).keys() - {"nodeSelector"}
        settings = bind(_without(value, "nodeSelector"), PlacementConfig, path)
        names = [fields_of(PlacementConfig)[key].name for key in given]
        selector = bind(_without(value, *given), _Selected, path).node_selector
        overrides.append(Override(selector, {name: getattr(settings, name) for name in names}))
    return tuple(overrides)


def _without(value: Value, *keys: str) -> Value:
    kept = {key: item for key, item in mapping(value, "").items() if key not in keys}
    return dataclasses.replace(value, content=kept)
