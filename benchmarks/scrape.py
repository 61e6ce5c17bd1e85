"""The CPU time of a whole scrape of series that have all just grown, beside prometheus-client's rendering alone."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from perfbpfd.outputs.export.negotiation import ScrapeFormat
from tests.support.daemon import get
from tests.support.metrics import Metrics

SERIES, TRIES = 10_000, 15
PLAIN: dict[str, str] = {}
GZIP = {"Accept-Encoding": "gzip"}
PROTOBUF = {"Accept": ScrapeFormat.PROTOBUF.value}


class Prepared(Collector):
    """Its samples are made beforehand, so that only rendering is timed."""

    def __init__(self, series: int) -> None:
        self._family = CounterMetricFamily("perfbpfd_calls", "Hits", labels=("comm", "key"))
        for key in range(series):
            self._family.add_metric(("calls", str(key)), TRIES)

    def collect(self) -> list[CounterMetricFamily]:
        return [self._family]


def _generate_latest(series: int) -> float:
    registry = CollectorRegistry()
    registry.register(Prepared(series))
    times = []
    for _ in range(TRIES):
        began = time.process_time()
        generate_latest(registry)
        times.append(time.process_time() - began)
    return statistics.median(times) * 1e3


def _scrapes(program: Path, series: int, *requests: dict[str, str]) -> list[float]:
    """For each kind of request, the median milliseconds of the daemon, its front and its client together."""
    probe = {"uprobe": f"{program}:site0", "labels": {"comm": "comm", "key": "arg0"}, "max_series": series}
    times: list[list[float]] = [[] for _ in requests]
    with tools.perfbpfd(program.parent, {"calls": probe}) as daemon:
        port, pids = daemon.port, [daemon.process.pid, *(front.pid for front in daemon.fronts())]
        for _ in range(TRIES):
            for headers, taken in zip(requests, times, strict=True):
                workload.run(program, "each", 1, series)
                began = sum(map(tools.cpu_seconds, pids)) + time.process_time()
                get(port, headers=headers)
                # The daemon's thread outlives the response by a little.
                time.sleep(0.02)
                taken.append(sum(map(tools.cpu_seconds, pids)) + time.process_time() - began)
        counts = Metrics(get(port).body.decode()).by("calls_total", "key")
    expect("perfbpfd's series", counts, dict.fromkeys(map(str, range(series)), TRIES * len(requests)))
    return [statistics.median(taken) * 1e3 for taken in times]


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    plain, compressed, protobuf = _scrapes(program, SERIES, PLAIN, GZIP, PROTOBUF)
    library = _generate_latest(SERIES)
    [large] = _scrapes(program, 10 * SERIES, PLAIN)
    figures = {"perfbpfd": plain, "generate_latest": library}
    yield Row("a scrape of 10,000 live series", "CPU ms", figures, "a fifth of generate_latest's", library / 5)
    yield Row("a scrape of 10,000, with gzip", "CPU ms", {"perfbpfd": compressed})
    yield Row("a scrape of 10,000, in protobuf", "CPU ms", {"perfbpfd": protobuf}, "the same fifth", library / 5)
    figures = {"perfbpfd": large, "generate_latest": _generate_latest(10 * SERIES)}
    yield Row("a scrape of 100,000 live series", "CPU ms", figures, "12 times that of 10,000", 12 * plain)
