"""From starting the process until twenty probes are attached."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, twenty, workload
from benchmarks.results import Row

TRIES = 5


def _perfbpfd(program: Path) -> float:
    began = time.perf_counter()
    with tools.perfbpfd(program.parent, twenty.for_perfbpfd(program), wait=False) as daemon:
        while "ready: " not in daemon.log:
            if daemon.process.poll() is not None:
                raise RuntimeError(f"perfbpfd ended early:\n{daemon.log}")
            time.sleep(0.005)
        taken = time.perf_counter() - began
        twenty.call_each(program)
        twenty.check_perfbpfd(daemon)
    return taken


def _cold(program: Path) -> float:
    shutil.rmtree(program.parent / "cache", ignore_errors=True)
    return _perfbpfd(program)


def _bpftrace(program: Path) -> float:
    began = time.perf_counter()
    with tools.bpftrace(twenty.for_bpftrace(program)) as peer:
        taken = time.perf_counter() - began
        twenty.call_each(program)
        twenty.check_bpftrace(peer)
    return taken


def _bcc(program: Path) -> float:
    began = time.perf_counter()
    with tools.bcc("bcc_twenty", program) as peer:
        peer.read()
        taken = time.perf_counter() - began
        twenty.call_each(program)
        twenty.check_bcc(peer)
    return taken


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    # In turns, so that a busy spell of the machine falls on all alike.
    tries = [[start(program) for start in (_cold, _perfbpfd, _bpftrace, _bcc)] for _ in range(TRIES)]
    cold, cached, bpftrace, bcc = map(min, zip(*tries, strict=True))
    peers = {"bpftrace": bpftrace, "bcc": bcc}
    target = "1.82 times bpftrace's"
    yield Row("start, 20 probes, from the cache", "s", {"perfbpfd": cached, **peers}, target, bpftrace * 0.2 / 0.11)
    yield Row("start, 20 probes, cold", "s", {"perfbpfd": cold, **peers}, "twice bcc's", 2 * bcc)
