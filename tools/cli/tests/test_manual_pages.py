"""What the pages on the command, on troubleshooting and on metrics say is true."""

import re
import subprocess
from pathlib import Path
from typing import get_args

import yaml

from bayplan.cli.doctor.findings import Check
from bayplan.cli.nodes.attention import OF_THE_CLUSTER
from bayplan.common.reports.attention import Kind
from bayplan.sandbox import toolchain

DOCS = Path(__file__).parents[3] / "docs"


def first_column(page):
    rows = re.findall(r"^\| (.*?) \|", (DOCS / page).read_text(), re.MULTILINE)
    return {name for cell in rows for name in re.findall("`(.*?)`", cell)}


def test_every_kind_of_attention_and_every_check_is_described():
    assert {*get_args(Kind), *OF_THE_CLUSTER} - first_column("troubleshooting.md") == set()
    assert set(get_args(Check)) - first_column("reference/cli.md") == set()


def test_every_alert_is_described():
    rules = (DOCS.parent / "deploy/components/monitoring/alerts.yaml").read_text()
    alerts = set(re.findall(r"alert: (\w+)", rules))
    assert alerts
    assert alerts - first_column("reference/troubleshooting.md") == set()


def test_the_two_queries_give_their_answers_in_prometheus(tmp_path):
    """The pod "old" had accel0 for ten hours, and then "new" took it over."""
    pages = (DOCS / "observability.md", DOCS / "reference/observability.md")
    text = "".join(page.read_text() for page in pages)
    who, how_busy = re.findall(r"```promql\n(.*?)```", text, re.DOTALL)

    def device(number, node="gpu-7"):
        return f'node="{node}", resource="example.com/gpu", device="gpu-accel{number}-a05"'

    def holder(pod):
        return f'namespace="ml", pod="{pod}", container="main"'

    series = {
        f"bayplan_container_device{{{holder('old')}, {device(0)}}}": "1x9 stale",
        f"bayplan_container_device{{{holder('new')}, {device(0)}}}": "_x10 1x10",
        f"bayplan_container_device{{{holder('other')}, {device(1)}}}": "1x20",
        f"bayplan_container_device{{{holder('far')}, {device(0, 'gpu-8')}}}": "1x20",
        f'bayplan_device_info{{{device(0)}, id="accel0", uuid="GPU-0"}}': "1x20",
        f'bayplan_device_info{{{device(1)}, id="accel1"}}': "1x20",
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-0", device="nvidia0", pod="dcgm"}': "85x20",
    }
    holders = [{"labels": f"{{{holder(pod)}}}", "value": 1} for pod in ("old", "new")]
    busy = {"labels": f'{{{holder("new")}, {device(0)}, uuid="GPU-0", UUID="GPU-0"}}', "value": 85}
    case = {
        "interval": "1h",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": who, "eval_time": "20h", "exp_samples": holders},
            {"expr": how_busy, "eval_time": "20h", "exp_samples": [busy]},
        ],
    }
    cases = tmp_path / "cases.yaml"
    cases.write_text(yaml.safe_dump({"evaluation_interval": "1h", "tests": [case]}))
    command = [toolchain.program("promtool"), "test", "rules", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
