"""A pod's path through all five services, in a real Jaeger."""

import json
import subprocess
import time

import httpx2 as httpx
import pytest

from bayplan.sandbox.options import OTLP_PORT, SERVICES
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for
from testkit.whole_node import EXCLUSIVE_CPU, INVENTORY, RESERVED_CPUS, WHOLE_CPU, run_holder

pytestmark = [
    pytest.mark.slow,  # Building Jaeger takes ten minutes of CPU.
    pytest.mark.skipif(not RESERVED_CPUS, reason="an exclusive CPU needs two"),
]
PATH = [
    ("bayplan-device-plugin", "device-plugin.allocate"),
    ("bayplan-dra-driver", "dra-driver.prepare"),
    ("bayplan-orm", "orm.place"),
    ("bayplan-podresources", "podresources.holdings"),
    ("bayplan-informer", "informer.holdings"),
]
IDLE_SECONDS = 11
"""Longer than the services' polls of kubelet and Redis."""


@pytest.fixture(scope="module")
def node():
    with running_sandbox(inventory=INVENTORY, jaeger=True) as node:
        node.holder = run_holder(node, "holder")
        yield node


def ask_jaeger(node, path, **query):
    """From the host, at the URL that `bayplan sandbox up --jaeger` prints."""
    reply = httpx.get(f"{node.jaeger_url}/api/{path}", params=query, trust_env=False, timeout=30)
    assert reply.is_success, reply.text
    return reply.json()["data"] or []


def last_spans(node, manifest):
    """The last span of each kind in the pod's trace, by service and name, in order of time."""
    (trace,) = ask_jaeger(node, f"traces/{manifest['metadata']['uid'].replace('-', '')}")
    last = {}
    for span in sorted(trace["spans"], key=lambda span: span["startTime"]):
        kind = trace["processes"][span["processID"]]["serviceName"], span["operationName"]
        last.pop(kind, None)
        last[kind] = {tag["key"]: tag["value"] for tag in span["tags"]}
    return last


def whole_path(node):
    spans = last_spans(node, node.holder)
    assert list(spans) == PATH
    assert spans[PATH[-1]]["bayplan.cpus"] == str(EXCLUSIVE_CPU)
    return spans


def test_a_pods_uid_finds_one_trace_through_all_five_services(node):
    allocated, prepared, placed, merged, informed = wait_for(lambda: whole_path(node)).values()
    story = json.loads(node.run(["bayplan", "explain", "holder", "-o", "json"]))
    assert story["trace_id"] == node.holder["metadata"]["uid"].replace("-", "")
    plugins, claims = story["containers"][0]["devices"]

    assert json.loads(allocated["bayplan.device.ids"]) == [plugins["id"]]
    assert json.loads(prepared["bayplan.device.ids"]) == [claims["id"]]
    assert (placed["bayplan.admitted"], placed["bayplan.reason"]) == (True, story["decision"])
    assert "example.com/zero" in placed["bayplan.hints"]
    for span in (merged, informed):
        held = [f"{each['resource']}={each['id']}" for each in (plugins, claims)]
        assert json.loads(span["bayplan.device.ids"]) == held


def test_idle_services_emit_no_spans(node):
    def spans():
        return {
            (span["operationName"], span["spanID"])
            for service in SERVICES
            for trace in ask_jaeger(node, "traces", service=f"bayplan-{service}", limit=1000)
            for span in trace["spans"]
            if span["startTime"] > idle_since * 1e6
        }

    wait_for(lambda: whole_path(node))
    idle_since = 0
    assert spans()
    idle_since = time.time()
    time.sleep(IDLE_SECONDS)  # Only time can show that nothing happens.
    assert spans() == set()


def test_a_refusal_is_an_error_in_the_pods_trace(node):
    refused = node.create_pod(pod("refused", limits=WHOLE_CPU))
    placed = wait_for(lambda: last_spans(node, refused).get(("bayplan-orm", "orm.place")))
    assert (placed["bayplan.admitted"], placed["error"]) == (False, True)
    assert "0 free" in placed["bayplan.reason"]
    node.delete_pods("refused")


def test_without_the_collector_pods_get_their_hardware_and_doctor_says_so(node):
    def collector():
        doctor = ["bayplan", "doctor", "-ojson", f"--otlp-endpoint=http://127.0.0.1:{OTLP_PORT}"]
        done = subprocess.run(node.entering(doctor), capture_output=True, text=True)
        (found,) = [f for f in json.loads(done.stdout)["findings"] if f["check"] == "collector"]
        return found["level"], done.returncode

    assert collector() == ("ok", 0)
    node.stop("jaeger")
    assert collector() == ("fault", 1)
    node.delete_pods("holder")
    run_holder(node, "successor")
    allowed = node.pod_exec("successor", "grep Cpus_allowed_list /proc/self/status | cut -f2")
    assert allowed == str(EXCLUSIVE_CPU)
