"""The files of monitoring/, as far as they can be checked without a server."""

import json
import re

import yaml

from perfbpfd.catalog import bundled
from tests.support.daemon import ROOT, sh

MONITORING = ROOT / "monitoring"


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    sh(f"cd {MONITORING} && promtool check config prometheus.yml >&2 && promtool test rules tests.yml >&2")


def test_every_alert_has_a_rule_test_that_fires_it():
    alerts = set(re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    tests = yaml.safe_load((MONITORING / "tests.yml").read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts


def test_the_dashboard_shows_every_bundled_probe_from_the_chosen_data_source():
    text = (MONITORING / "dashboard.json").read_text()
    assert [name for name in bundled() if f"perfbpfd_{name}_" not in text] == []
    dashboard = json.loads(text)
    assert [each["name"] for each in dashboard["templating"]["list"] if each["type"] == "datasource"] == ["datasource"]
    charts = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    assert {each["datasource"]["uid"] for chart in charts for each in (chart, *chart["targets"])} == {"${datasource}"}


def test_the_manual_lists_every_bundled_probe_and_alert():
    rows = re.findall(r"^\| `(\w+)` \| `perfbpfd_\1_", (ROOT / "docs/catalog.md").read_text(), re.MULTILINE)
    assert sorted(rows) == list(bundled())
    alerts = re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    assert [name for name in alerts if f"`{name}`" not in (ROOT / "docs/fleet.md").read_text()] == []
