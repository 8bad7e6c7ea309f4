"""Holds the foreign protocols against tables taken from upstream."""

import importlib
import json

import pytest
from google.protobuf import descriptor_pb2

STUBS = {
    "deviceplugin-v1beta1": "deviceplugin_v1beta1",
    "dra-health-v1": "dra_health_v1",
    "dra-health-v1alpha1": "dra_health_v1alpha1",
    "dra-v1": "dra_v1",
    "dra-v1alpha3": "dra_v1alpha3",
    "dra-v1beta1": "dra_v1beta1",
    "nri": "nri",
    "pluginregistration-v1": "pluginregistration_v1",
    "podresources-v1": "podresources_v1",
    "podresources-v1-katalyst": "podresources_v1",
    "podresources-v1alpha1": "podresources_v1alpha1",
    "resourceplugin-v1alpha1": "resourceplugin_v1alpha1",
}
Field = descriptor_pb2.FieldDescriptorProto


def described(stub):
    """The stub and what it imports, in the tables' own form."""
    file = importlib.import_module(f"bayplan.wire.{stub}_pb2").DESCRIPTOR
    found = {"package": file.package, "services": {}, "messages": {}, "enums": {}}

    def short(name):
        return name.removeprefix(".").removeprefix(f"{file.package}.")

    def type_of(field, message):
        if not field.type_name:
            name = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        else:
            name = short(field.type_name)
        for entry in message.nested_type:
            if name.endswith(f".{entry.name}"):
                return "map<{},{}>".format(*(type_of(part, entry) for part in entry.field))
        if field.label == Field.LABEL_REPEATED:
            return f"repeated {name}"
        return f"optional {name}" if field.proto3_optional else name

    def visit(each):
        proto = descriptor_pb2.FileDescriptorProto.FromString(each.serialized_pb)
        for message in proto.message_type:
            fields = {(f.number, f.name, type_of(f, message)) for f in message.field}
            found["messages"][short(f"{proto.package}.{message.name}")] = fields
        for enum in proto.enum_type:
            found["enums"][enum.name] = {value.name: value.number for value in enum.value}
        for service in proto.service:
            found["services"][service.name] = {
                m.name: [short(m.input_type), "stream " * m.server_streaming + short(m.output_type)]
                for m in service.method
            }
        for dependency in each.dependencies:
            visit(dependency)

    visit(file)
    return found


def merged(shared_data, stub):
    tables = [
        json.loads((shared_data / "wire" / f"{table}.json").read_text())
        for table, its_stub in STUBS.items()
        if its_stub == stub
    ]
    whole = {"package": tables[0]["package"], "services": {}, "messages": {}, "enums": {}}
    for table in tables:
        whole["enums"] |= table["enums"]
        for name, methods in table["services"].items():
            whole["services"].setdefault(name, {}).update(methods)
        for name, fields in table["messages"].items():
            whole["messages"].setdefault(name, set()).update(map(tuple, fields))
    return whole


def test_every_table_has_a_stub(shared_data):
    assert {path.stem for path in (shared_data / "wire").glob("*.json")} == set(STUBS)


@pytest.mark.parametrize("stub", sorted(set(STUBS.values()) - {"nri"}))
def test_protocol_is_complete_and_exact(shared_data, stub):
    assert described(stub) == merged(shared_data, stub)


def test_nri_is_an_exact_subset(shared_data):
    ours, theirs = described("nri"), merged(shared_data, "nri")
    assert ours["package"] == theirs["package"]
    assert ours["services"].keys() == theirs["services"].keys()
    for name, methods in ours["services"].items():
        assert methods.items() <= theirs["services"][name].items()
    for name, fields in ours["messages"].items():
        assert fields <= theirs["messages"][name]
    assert ours["enums"].items() <= theirs["enums"].items()
