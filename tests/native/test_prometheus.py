"""What a real Prometheus makes of the protobuf format. `make test-matrix` runs this with Prometheus 3 too."""

import random

import pytest

from tests.support.daemon import get, wait_for
from tests.support.prometheus import Prometheus, version
from tests.support.workloads import run

PROTOBUF = {"Accept": "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"}
PROBES = """
    waits: {uprobe: "TARGET:call", labels: [comm], histogram: {value: arg0, unit: ns, buckets: native, exemplar: [pid]}}
    sizes: {uprobe: "TARGET:call", labels: [comm], histogram: {value: arg0, unit: bytes, buckets: [10, 1048576]}}
    total: {uprobe: "TARGET:call", labels: [comm], sum: {value: arg0, unit: us}}
    last: {uprobe: "TARGET:narrow", gauge: arg0.as(int)}
"""


def test_it_reads_every_metric_and_the_true_quantiles(start, target, tmp_path):
    daemon, rng = start(PROBES), random.Random(15)
    values = sorted([0, 0, *(round(rng.lognormvariate(13, 1.5)) for _ in range(3000))])
    pid = run(target, "pid", "name", 'é"\\', *(word for value in values for word in ("one", value)), "narrow", -7)
    text, is_prometheus_3 = daemon.scrape(), version() >= (3, 0)
    features = ["native-histograms", *["created-timestamp-zero-ingestion"] * is_prometheus_3]
    with Prometheus(tmp_path / "prometheus").scraping(daemon.port, features=features) as prometheus:
        prometheus.wait_until_ready()
        [count] = wait_for(lambda: prometheus.query("histogram_count(perfbpfd_waits_seconds)")).values()
        assert count == len(values)
        [total] = prometheus.query("histogram_sum(perfbpfd_waits_seconds)").values()
        assert total == pytest.approx(sum(values) / 1e9, rel=1e-12)
        for share in (0.5, 0.99):
            [quantile] = prometheus.query(f"histogram_quantile({share}, perfbpfd_waits_seconds)").values()
            assert quantile == pytest.approx(values[int(share * len(values))] / 1e9, rel=0.1)

        stored = {}
        for each in prometheus.api("query", query='{__name__=~"perfbpfd_.*"}')["result"]:
            labels = {name: value for name, value in each["metric"].items() if name not in ("job", "instance")}
            if "value" in each:
                stored[labels.pop("__name__"), frozenset(labels.items())] = float(each["value"][1])
        assert stored == {
            (f"perfbpfd_{name}", frozenset(pair for pair in pairs if pair[1])): value
            for name, series in text.samples.items()
            if not name.startswith("process_")
            for pairs, value in series.items()
        }
        assert prometheus.query("process_resident_memory_bytes")

        if is_prometheus_3:
            [series] = wait_for(lambda: prometheus.api("query_exemplars", query="perfbpfd_waits_seconds"))
            assert {each["labels"]["pid"] for each in series["exemplars"]} == {pid.strip()}
            # Only the time at which the series began tells Prometheus that it was 0 before.
            run(target, "name", "rare", "one", 5)
            lowest = 'min_over_time(perfbpfd_total_seconds_total{comm="rare"}[5m])'
            assert list(wait_for(lambda: prometheus.query(lowest)).values()) == [0]

    if is_prometheus_3:
        # This feature alone makes it ask for protobuf, though it takes no native buckets.
        other = Prometheus(tmp_path / "other")
        with other.scraping(daemon.port, features=["created-timestamp-zero-ingestion"]):
            other.wait_until_ready()
            wait_for(lambda: other.query("up == 1"))
            assert other.query("perfbpfd_waits_seconds_count", "comm") == {'é"\\': len(values), "rare": 1}


def test_series_keep_the_time_at_which_they_began_over_a_restart(keeper, configure, target):
    def our_families(daemon):
        body = get(daemon.port, headers=PROTOBUF).body
        return body[: body.index(b"perfbpfd_probe_up")]

    # An exemplar gets its Unix time when it is read, which differs by nanoseconds.
    config = configure(PROBES.replace(", exemplar: [pid]", ""))
    with keeper.start(config) as first:
        run(target, "one", 5)
        first.scrape()
        run(target, "name", "later", "one", 7)
        before = our_families(first)
    with keeper.start(config) as second:
        assert our_families(second) == before
