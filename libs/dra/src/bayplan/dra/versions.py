"""Where older versions of resource.k8s.io differ from v1, whose form the readers know. No I/O."""

from typing import Any

from msgspec import field

from bayplan.common.kube.objects import Fields

Json = dict[str, Any]


def fields_of(entry: Json) -> Json:
    """The fields of a slice's entry. Up to v1beta1 they are under `basic`."""
    fields: Json = entry.get("basic", entry)
    return fields


def entry_in(version: str, name: str, fields: Json) -> Json:
    """A slice's entry as that version writes it."""
    return {"name": name} | ({"basic": fields} if version == "v1beta1" else fields)


def capacity_of(written: Json | str) -> Json:
    """A device's capacity. Kubernetes 1.31 writes the bare quantity."""
    return written if isinstance(written, dict) else {"value": written}


def exactly_of(request: Json) -> Any:
    """What a request without `firstAvailable` asks for. Up to v1beta1 it has no `exactly`."""
    return request.get("exactly") or request


class _NamedResult(Fields, frozen=True):
    named_resources: dict[str, str] = field(default_factory=dict)
    vendor_request_parameters: Any = None


class _StructuredData(Fields, frozen=True):
    node_name: str = ""
    vendor_class_parameters: Any = None
    vendor_claim_parameters: Any = None
    results: tuple[_NamedResult, ...] = ()


class ResourceHandle(Fields, frozen=True):
    """One driver's part of an allocation in Kubernetes 1.30."""

    driver_name: str = ""
    structured_data: _StructuredData = field(default_factory=_StructuredData)
