"""Exemplars: the latest hit of each bucket."""

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.daemon import get, wait_for
from tests.support.prometheus import Prometheus
from tests.support.workloads import run

PROBES = """
    sizes: {uprobe: "TARGET:call", labels: [comm], histogram: {value: arg0, buckets: [10, 100], exemplar: [pid, arg1]}}
    naps: {uprobe: "TARGET:nap", latency: {buckets: [1s], exemplar: {long: {value: '"LONG"', size: 300}, who: comm}}}
""".replace("LONG", "x" * 200)


def exemplars(daemon, metric):
    """By labels, as the official parser reads them."""
    text = get(daemon.port, headers={"Accept": "application/openmetrics-text"}).body.decode()
    [family] = [each for each in text_string_to_metric_families(text) if each.name == f"perfbpfd_{metric}"]
    with_one = (sample for sample in family.samples if sample.exemplar)
    return {tuple(each.labels.values()): (each.exemplar.labels, each.exemplar.value) for each in with_one}


def test_each_bucket_has_its_latest_hit(start, target):
    daemon = start(PROBES)
    first = run(target, "pid", "six", 5, 1, 0, 0, 0, 0, "six", 50, 2, 0, 0, 0, 0).strip()
    second = run(target, "pid", "six", 7, 3, 0, 0, 0, 0, "name", 'a"\\b', "six", 500, 4, 0, 0, 0, 0, "nap", 1).strip()
    assert exemplars(daemon, "sizes") == {
        ("target", "10.0"): ({"pid": second, "arg1": "3"}, 7),
        ("target", "100.0"): ({"pid": first, "arg1": "2"}, 50),
        ('a"\\b', "+Inf"): ({"pid": second, "arg1": "4"}, 500),
    }
    metrics = daemon.scrape()
    cut = "x" * 114 + "…"
    assert exemplars(daemon, "naps_seconds") == {
        ("1.0",): ({"long": cut, "who": 'a"\\b'}, metrics.value("naps_seconds_sum"))
    }
    assert " # " not in metrics.text
    assert daemon.reload(daemon.config.read_text().replace("[pid, arg1]", "[comm]")).returncode == 0
    assert daemon.scrape().value("sizes_count") == 4


def test_prometheus_returns_them(start, target, tmp_path):
    daemon = start(PROBES)
    pid = run(target, "pid", "one", 42, "name", '"a"', "nap", 1).strip()
    with Prometheus(tmp_path / "prometheus").scraping(daemon.port) as prometheus:
        prometheus.wait_until_ready()
        [series] = wait_for(lambda: prometheus.api("query_exemplars", query="perfbpfd_sizes_bucket"))
        [with_quotes] = wait_for(lambda: prometheus.api("query_exemplars", query="perfbpfd_naps_seconds_bucket"))
    assert [each["labels"]["long"] for each in with_quotes["exemplars"]] == ["x" * 115 + "…"]
    assert series["seriesLabels"]["le"] == "100.0"
    assert [(each["labels"], each["value"]) for each in series["exemplars"]] == [({"pid": pid, "arg1": "0"}, "42")]
