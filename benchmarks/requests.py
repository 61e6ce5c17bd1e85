"""What the probes of requests add to each request, and to other protocols' calls, in a guest that counts instructions.

In the guest: python -m benchmarks.requests PROGRAM
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from tests.support.daemon import Daemon

PROBES = {"http": "http_requests", "postgres": "postgres_queries", "redis": "redis_commands", "dns": "dns_queries"}
SIDES = ("client", "server")
MOST_PER_REQUEST, MOST_PER_CALL = 2500, 600
REQUESTS, CALLS_PER_REQUEST = 1000, 4
# The daemon's CPU is read over so many guest seconds, which are two periods of its sweeps, at each of these rates.
# The best of some rounds counts, which leaves out its start and its rarer work.
SECONDS, RATES, ROUNDS = 20, (100, 1000), 3


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("requests", workload.build("requests", folder), *tools.COUNTING_GUEST)
    figures = json.loads((folder / "requests.json").read_text())
    for protocol, probe in PROBES.items():
        for side, added in zip(SIDES, figures[protocol][protocol], strict=True):
            yield Row(f"{probe}, {side}", "instructions per request", {"perfbpfd": added}, "the goal", MOST_PER_REQUEST)
    for protocol, other, words in (("http", "other", "TCP"), ("dns", "other_udp", "UDP")):
        added = round(sum(figures[protocol][other]) / CALLS_PER_REQUEST)
        what = f"{PROBES[protocol]}, another protocol over {words}"
        yield Row(what, "instructions per call", {"perfbpfd": added}, "the goal", MOST_PER_CALL)
    slow, fast = figures["daemon"]
    yield Row(f"the daemon, at {RATES[0]} requests a second", "ms of CPU", {"perfbpfd": slow})
    yield Row(f"the daemon, at {RATES[1]:,}", "ms of CPU", {"perfbpfd": fast}, "the same, within a tenth", 1.1 * slow)


def _daemons_time(daemon: Daemon, program: Path, rate: int) -> float:
    """In milliseconds, with a scrape at the end."""
    before, deadline = tools.cpu_seconds(daemon.process.pid), time.monotonic() + SECONDS
    # Requests take some time themselves, so these end early and the rest of the time is filled.
    workload.run(program, "http", rate * SECONDS, round(0.8e6 / rate))
    time.sleep(max(deadline - time.monotonic(), 0))
    daemon.scrape()
    return 1000 * (tools.cpu_seconds(daemon.process.pid) - before)


def _in_guest(program: Path, folder: Path) -> dict[str, object]:
    def times(kind: str) -> list[float]:
        return workload.run(program, kind, REQUESTS)[0]

    bare = {kind: times(kind) for kind in (*PROBES, "other", "other_udp")}
    figures: dict[str, object] = {}
    with tools.perfbpfd(folder, {}) as daemon:
        for protocol, probe in reversed(PROBES.items()):
            tools.reload(daemon, {}, include=[probe])
            kinds = protocol, "other", "other_udp"
            figures[protocol] = {kind: [a - b for a, b in zip(times(kind), bare[kind], strict=True)] for kind in kinds}
            counts = daemon.scrape().by(f"{probe}_seconds_count", "side", "port")
            of_workload = [count for (_, port), count in counts.items() if int(port) != daemon.port]
            expect(f"the counts of {probe}", of_workload, [REQUESTS] * len(SIDES))
        rounds = [[_daemons_time(daemon, program, rate) for rate in RATES] for _ in range(ROUNDS)]
        figures["daemon"] = [min(of_rate) for of_rate in zip(*rounds, strict=True)]
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(os.environ["OUT"], "requests.json").write_text(json.dumps(_in_guest(Path(sys.argv[1]), Path(scratch))))
