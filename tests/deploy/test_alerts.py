"""The alert rules, evaluated by Prometheus's own promtool."""

import json
from typing import get_args

from bayplan.common.reports.attention import Kind
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from testkit.manifests import DEPLOY

OWN_ALERTS = {
    "pod-refused": "BayplanPodRefused",
    "device-lost": "BayplanDeviceUnhealthy",
    "device-unhealthy": "BayplanDeviceUnhealthy",
    "device-cordoned": None,
    # BayplanInventoryRefused has a metric of its own.
    "inventory-refused": None,
}


def case(series, alert, minutes=11):
    """After so many minutes of these series, only that alert fires, and once."""
    firing = [{"labels": f'{{alertname="{alert}", node="a"}}', "value": 1}] if alert else []
    query = 'count by (alertname, node) (ALERTS{alertstate="firing"})'
    return {
        "name": " ".join(series),
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{n}x{minutes}"} for name, n in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minutes}m", "exp_samples": firing}],
    }


def test_each_kind_of_trouble_fires_one_alert_without_podresources(tmp_path):
    gauges = {kind: f'bayplan_attention{{kind="{kind}", node="a"}}' for kind in get_args(Kind)}
    quiet = dict.fromkeys(gauges.values(), 0)
    cases = [case(quiet, None)]
    for kind, gauge in gauges.items():
        cases.append(case(quiet | {gauge: 2}, OWN_ALERTS.get(kind, "BayplanNeedsAttention")))
    both = {gauges["device-lost"]: 1, 'bayplan_resource_unhealthy{node="a", resource="r"}': 1}
    cases.append(case(both, "BayplanDeviceUnhealthy"))
    cordoned = {gauges["device-cordoned"]: 1, 'bayplan_resource_unhealthy{node="a"}': 1}
    cases.append(case(cordoned, None))
    cases.append(case(cordoned, "BayplanDeviceStillCordoned", minutes=24 * 60 + 1))
    cases.append(case({'bayplan_resource_unhealthy{node="a"}': 1}, "BayplanDeviceUnhealthy"))
    cases.append(case({'bayplan_podresources_source_up{node="a"}': 0}, "BayplanReportStale"))
    cases.append(case({'bayplan_inventory_valid{node="a"}': 0}, "BayplanInventoryRefused"))
    cases.append(case({'up{job="bayplan-orm", node="a"}': 0}, "BayplanServiceDown"))
    rules = str(DEPLOY / "components/monitoring/alerts.yaml")
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [rules], "tests": cases}))
    assert "SUCCESS" in run(
        [toolchain.program("promtool"), "test", "rules", tmp_path / "cases.yaml"]
    )
