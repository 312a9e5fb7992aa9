import json
import re

import pytest

from tests.support.monitoring import DEPLOY, eventually, prometheus

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/lastgood.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
# What Grafana puts in, with "All" selected.
VARIABLES = {"$__rate_interval": "1m", "$__range": "3h", "$job_name": ".*", "$instance": ".*"}


@pytest.fixture(scope="module")
def server(busy_node, tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("dashboard"), [busy_node]) as server:
        eventually(lambda: server.query("count_over_time(lastgood_steps_total[1m]) > 2"))
        yield server


def check(server, expr, *templates):
    """Requires data, with every label that a legend or a title asks for."""
    series = server.query(re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], expr))
    assert series, f"no data for {expr}"
    wanted = set(re.findall(r"{{(\w+)}}", " ".join(templates)))
    for one in series:
        assert wanted <= one["metric"].keys(), expr
    return series


def test_every_panel_has_data(server):
    assert len(PANELS) > 20
    for panel in PANELS:
        assert panel["targets"], panel["title"]
        for target in panel["targets"]:
            check(server, target["expr"], target["legendFormat"])


def test_incidents_are_marked_at_their_own_time_in_milliseconds(server):
    (marks,) = DASHBOARD["annotations"]["list"]
    series = check(server, marks["expr"], marks["titleFormat"], marks["textFormat"])
    now, value = series[0]["value"]
    assert marks["useValueForTime"]
    assert float(value) / 1000 == pytest.approx(now, abs=3600)


def test_every_variable_has_values(server):
    queries = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    assert len(queries) == 2
    for query in queries:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
        check(server, metric, "{{" + label + "}}")


def test_every_metric_in_the_alert_rules_is_exported(server):
    names = set(re.findall(r"(?<![:\w])lastgood_\w+", (DEPLOY / "prometheus/rules.yml").read_text()))
    assert "lastgood_incident_timestamp_seconds" in names
    assert [name for name in sorted(names) if not server.query(name)] == []
