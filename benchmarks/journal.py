"""What the journal adds to a scrape of 100,000 histograms, among which are new ones."""

from __future__ import annotations

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks import workload
from benchmarks.results import Row, expect
from perfbpfd import Engine
from perfbpfd.reading.readers.series import SeriesReader
from perfbpfd.running.state.journal import Journal
from tests.support.keeper import Keeper

SERIES, NEW_PER_SCRAPE, SCRAPES = 100_000, 1000, 9
TARGET_MS = 20


@contextlib.contextmanager
def _timing(owner: type, method: str, times: list[float]) -> Iterator[None]:
    """Add the seconds of each call of a method to a list."""
    real = getattr(owner, method)

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        result = real(*arguments)
        times.append(time.perf_counter() - began)
        return result

    with mock.patch.object(owner, method, timed):
        yield


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    probe = {"uprobe": f"{program}:site0", "labels": {"key": "arg0"}, "histogram": "arg0", "max_series": SERIES}
    config = json.dumps({"inventory": False, "probes": {"sizes": probe}})
    sizes = range(SERIES - SCRAPES * NEW_PER_SCRAPE, SERIES + 1, NEW_PER_SCRAPE)
    in_journal, reading = [], []
    with contextlib.closing(Keeper(folder)) as keeper:
        with Engine(store=keeper.store()) as engine:
            engine.apply(config)
            for series in sizes:
                workload.run(program, "each", 1, series)
                times: list[float] = []
                # `bind` notes a new series for the journal, and `write` encodes and appends the notes.
                with _timing(SeriesReader, "bind", times), _timing(Journal, "write", times):
                    began = time.perf_counter()
                    engine.snapshot()
                    reading.append(time.perf_counter() - began)
                in_journal.append(sum(times))
        with Engine(store=keeper.store()) as engine:
            engine.apply(config)
            snapshot = engine.snapshot()
    expect("the series after a restart", snapshot.value("perfbpfd_probe_series"), SERIES)
    expect("the hits after a restart", snapshot.value("perfbpfd_sizes_count"), sum(sizes))
    # In the first round every series is new.
    yield Row("reading 100,000 histograms, 1,000 new", "ms", {"perfbpfd": statistics.median(reading[1:]) * 1e3})
    figures = {"perfbpfd": statistics.median(in_journal[1:]) * 1e3}
    yield Row("of that, in the journal", "ms", figures, str(TARGET_MS), TARGET_MS)
