"""Flags, and seeded fuzzing of what nodes and users can write."""

import json
import random
from contextlib import suppress

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.errors import ConfigError
from bayplan.common.flags import parse_flags
from bayplan.common.kube.objects import Node
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.informer.node_slo import merge_over_defaults
from bayplan.informer.plugins.reports import find_fault
from bayplan.informer.server.settings import Settings
from bayplan.informer.topology.gpus import describe_gpus
from bayplan.informer.topology.zones import describe_topology
from bayplan.informer.usage.status import CollectPolicy
from testkit.informer import report

TEXTS = [
    "",
    "memory",
    "hugepages-2Mi",
    "a.com/b",
    "gpu",
    "type",
    "minor",
    "all",
    "../\n",
    "é" * 999,
]
JSON = [None, True, -1, 1 << 70, 0.5, "", "5m", [], [None], ["1h"], {}, {"enable": True}]


def settings(*flags):
    return parse_flags(Settings, flags, environment={})


def test_the_references_flags_keep_their_names_and_defaults():
    assert settings() == settings(
        "--kubelet-preferred-address-type=InternalIP",
        "--kubelet-sync-interval=10s",
        "--kubelet-sync-timeout=3s",
        "--kubelet-insecure-tls=false",
        "--kubelet-read-only-port=10255",
        "--node-topology-sync-interval=3s",
        "--disable-query-kubelet-config=false",
        "--enable-node-metric-report=true",
        "--report-interval=0",
        "--feature-gates=NodeTopologyReport=true",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kubelet-preferred-address-type=Nearest", "InternalIP"),
        ("--kubelet-read-only-port=0", "from 1 to 65535"),
        ("--feature-gates=Warp=true", "no gate 'Warp'"),
        ("--feature-gates=Accelerators", "Accelerators=true or"),
        ("--kubelet-server-name=a --kubelet-skip-tls-verify", "turn off"),
        ("--tls-cert-file=a", "go together"),
        ("--lease-duration=1500ms", "whole seconds"),
        ("--node-name=a,b", "not the name"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        settings(*flags.split())


def scalar(field, rng):
    if field.type == Field.TYPE_STRING:
        return rng.choice(TEXTS)
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.7
    if field.type == Field.TYPE_UINT64:
        return rng.choice([0, 1, 1 << 30, (1 << 64) - 1])
    if field.type == Field.TYPE_UINT32:
        return rng.choice([0, 0, 1, 2, (1 << 32) - 1])
    return rng.choice([0, 0, 1, 1, 2, 3, 64, (1 << 31) - 1, rng.choice([-1, 4])])


def fill(message, rng):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        for _ in range(rng.randrange(3) if field.is_repeated else rng.random() < 0.9):
            if field.message_type and field.message_type.GetOptions().map_entry:
                key, item = (scalar(part, rng) for part in field.message_type.fields)
                value[key] = item
            elif field.message_type:
                fill(value.add() if field.is_repeated else value, rng)
            elif field.is_repeated:
                value.append(scalar(field, rng))
            else:
                setattr(message, field.name, scalar(field, rng))
    return message


def test_any_reports_that_are_let_in_give_figures_that_add_up():
    rng, described = random.Random(1), 0
    for _ in range(300):
        bodies = ("devices", "claims", "placements", "holdings")
        sent = [report("n", **{kind: fill(getattr(Report(), kind), rng)}) for kind in bodies]
        views = {each.service: ReportView(FRESH, each) for each in sent if not find_fault(each)}
        json.dumps(describe_gpus(Node(), views))
        topology = describe_topology(Node(), [], views, {"cpuManagerPolicy": rng.choice(JSON)})
        for zone in topology["zones"] if topology else ():
            described += 1
            for each in zone["resources"]:
                sizes = [int(each[name]) for name in ("available", "allocatable", "capacity")]
                assert 0 <= sizes[0] <= sizes[1] <= sizes[2] < 1 << 63
    assert described > 50


def mutated(value, rng):
    if isinstance(value, dict) and rng.random() < 0.8:
        return {name: mutated(each, rng) for name, each in value.items()}
    return rng.choice(JSON) if rng.random() < 0.5 else value


def test_any_spec_is_merged_or_refused():
    rng = random.Random(2)
    policy = {"aggregateDurationSeconds": 1, "nodeAggregatePolicy": {"durations": ["5m"]}}
    for _ in range(300):
        spec = mutated({"slo": merge_over_defaults({}), "metricCollectPolicy": policy}, rng)
        spec = spec if isinstance(spec, dict) else {}
        given = spec["slo"] if isinstance(spec.get("slo"), dict) else {}
        assert "enable" in merge_over_defaults(given)["resourceQOSStrategy"]["beClass"]["cpuQOS"]
        with suppress(ValueError):
            assert 1 <= CollectPolicy.from_spec(spec).longest <= 12 * 3600


def test_a_qos_block_counts_only_when_it_is_enabled():
    blocks = {"cpuQOS": {"enable": True, "schedIdle": 1}, "memoryQOS": {"wmarkRatio": 80}}
    merged = merge_over_defaults({"resourceQOSStrategy": {"beClass": blocks}})
    best_effort = merged["resourceQOSStrategy"]["beClass"]
    assert (best_effort["cpuQOS"]["groupIdentity"], best_effort["cpuQOS"]["schedIdle"]) == (-1, 1)
    assert best_effort["memoryQOS"] == merged["resourceQOSStrategy"]["systemClass"]["memoryQOS"]
