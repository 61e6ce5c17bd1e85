"""The files of monitoring/, as far as they can be checked without a server."""

import json
import re

import yaml

from perfbpfd.probes.catalog import bundled
from tests.support.daemon import ROOT, sh

MONITORING = ROOT / "monitoring"


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    sh(f"cd {MONITORING} && promtool check config prometheus.yml >&2 && promtool test rules tests.yml >&2")


def test_each_rule_by_unit_has_a_twin_by_pod_that_sums_its_containers(tmp_path):
    rules = (MONITORING / "rules.yml").read_text()
    twins = [name.replace("job_unit", "job_namespace_pod") for name in re.findall(r"record: (job_unit:\S+)", rules)]
    inputs = []
    for metric in re.findall(r'rate\((\w+)\{pod!=""\}', rules):
        for owner in ('namespace="n", pod="p", container="a"', 'namespace="n", pod="p", container="b"', 'unit="u"'):
            buckets = ('le="1"', 'le="+Inf"') if metric.endswith("_bucket") else ('other="x"',)
            inputs += [{"series": f'{metric}{{job="j", {owner}, {each}}}', "values": "0+60x10"} for each in buckets]
    cases = [
        {
            "expr": f"round({name}, 0.25)",
            "eval_time": "10m",
            "exp_samples": [{"labels": '{job="j", namespace="n", pod="p"}', "value": 1 if "p99" in name else 2}],
        }
        for name in twins
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "rules.yml")], "tests": [test]}))
    assert len(twins) == 10
    sh(f"promtool test rules {tmp_path}/tests.yml >&2")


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


def test_the_dashboard_names_each_line_by_its_owner_even_if_it_has_none(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel.get("targets", ()) if "by (unit" in target["expr"]]
    # A kernel thread has none of the three labels. With owner_labels, nor has anything else outside a pod.
    owners = {"[no unit or pod]": "", "u  ": 'unit="u",', " n p": 'namespace="n", pod="p",'}
    tests = []
    for target in targets:
        assert target["legendFormat"].startswith("{{owner}}")
        query = re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "2m"))
        metric, wanted = re.search(r"perfbpfd_\w+", query)[0], "".join(re.findall(r'\w+="\w+"', query))
        rests = [f'le="{le}", {wanted}' for le in ("1", "+Inf")] if metric.endswith("_bucket") else [wanted]
        series = [f"{metric}{{{labels} {rest}}}" for labels in owners.values() for rest in rests]
        lines = [{"labels": f'{{owner="{name}"}}', "value": 1} for name in owners]
        case = {"expr": f"count by (owner) ({query})", "eval_time": "2m", "exp_samples": lines}
        inputs = [{"series": each, "values": "0+60x2"} for each in series]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [case]})
    assert tests
    (tmp_path / "tests.yml").write_text(json.dumps({"tests": tests}))
    sh(f"promtool test rules {tmp_path}/tests.yml >&2")


def test_the_manual_lists_every_bundled_probe_and_alert():
    rows = re.findall(r"^\| `(\w+)` \| `perfbpfd_\1_", (ROOT / "docs/catalog.md").read_text(), re.MULTILINE)
    assert sorted(rows) == list(bundled())
    alerts = re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    assert [name for name in alerts if f"`{name}`" not in (ROOT / "docs/fleet.md").read_text()] == []
