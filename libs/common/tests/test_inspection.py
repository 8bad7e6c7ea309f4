"""A node service's pages: who gets them, as a real API server decides."""

import json
import subprocess
import sys

import httpx2 as httpx
import pytest

from bayplan.api.report.v1.report_pb2 import Report
from testkit.processes import accepts, free_port, running, short_folder
from testkit.waiting import wait_for

NODE = "inspected"
SERVICE = """
import contextlib
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.common.errors import CommandError
from bayplan.common.reports.writer import reporting
from bayplan.common.service import run_service
from bayplan.common.settings import NodeServiceSettings

@contextlib.asynccontextmanager
async def service(settings, readiness):
    async with reporting("device-plugin", settings) as reporter:
        reporter.publish(DevicesReport(devices=[{"id": "stick"}]))
        yield

async def name(settings):
    return settings.node_name.encode()

async def survey(settings):
    raise CommandError("cannot read /etc/cdi")

run_service("device-plugin", NodeServiceSettings, service, pages={"name": name, "survey": survey})
"""


@pytest.fixture(scope="module")
def get(api_server):
    """The service's address is not 127.0.0.1, as where its metrics are open to the cluster."""
    port = free_port()
    with short_folder() as folder:
        flags = [f"--http-address=127.0.0.2:{port}", f"--node-name={NODE}", f"--run-dir={folder}"]
        flags += [f"--kubeconfig={api_server.kubeconfig_for('device-plugin')}"]
        flags += [f"--kubelet-dir={folder}"]

        def get(page, account=None, audience=f"bayplan-node:{NODE}"):
            headers = {}
            if account:
                wish = ["-n", "bayplan-system", "create", "token", account, "--audience", audience]
                headers["Authorization"] = f"Bearer {api_server.kubectl(*wish).strip()}"
            url = f"http://127.0.0.1:{port}/inspect/{page}"
            return httpx.get(url, headers=headers, trust_env=False, timeout=30)

        with running([sys.executable, "-c", SERVICE, *flags], log=folder / "log"):
            wait_for(lambda: accepts(port) and get("report", "bayplan-cli").is_success, within=60)
            yield get


def test_a_reader_gets_the_report_and_the_services_own_pages(get):
    report = Report.FromString(get("report", "bayplan-cli").content)
    assert (report.node, report.devices.devices[0].id) == (NODE, "stick")
    assert get("name", "bayplan-cli").text == NODE


@pytest.mark.parametrize(
    ("page", "why"), [("kubelet", "kubelet does not answer at"), ("survey", "cannot read /etc/cdi")]
)
def test_a_page_that_cannot_be_made_says_why(get, page, why):
    reply = get(page, "bayplan-cli")
    assert reply.status_code == 503
    assert why in reply.text


@pytest.mark.parametrize(
    ("caller", "status"),
    [
        ((), 401),
        (("bayplan-cli", "bayplan-node:another"), 401),
        (("bayplan-cli", "bayplan-informer"), 401),
        (("bayplan-device-plugin",), 403),
    ],
)
def test_nobody_else_gets_it(get, caller, status):
    reply = get("report", *caller)
    assert reply.status_code == status
    assert b"stick" not in reply.content


def test_a_services_command_examines_the_host(short_tmp):
    folders = [f"--sysroot={short_tmp}", f"--kubelet-dir={short_tmp}"]
    output = subprocess.check_output([sys.executable, "-c", SERVICE, "examine-host", *folders])
    facts = json.loads(output)
    assert not facts["kubelet"]["in_use"]
    assert facts["runtime"]["error"] == "no container runtime was found"
