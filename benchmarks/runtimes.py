"""Profiles of gunicorn beside py-spy's, and of javac beside the flight recorder's; and what a sample costs."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import tools
from benchmarks.results import Row, expect
from benchmarks.stacks import with_unwinder
from perfbpfd.kernel import bpf
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.profiles import folded, held, parse_folded
from tests.support.tracebacks import FOLDER

WORKLOADS = Path(__file__).resolve().parent / "workloads"
BIN = Path(sys.executable).parent
RATE, SECONDS, COUNTED_SECONDS, HOTTEST = 19, 60, 15, 5
# The samples of a second, on 64 busy CPUs.
BUSY_HOST = 64 * RATE
# A stack for one hit in so many slows a process down clearly, and the unwinder still keeps up.
OFTEN = 40
ADDRESS = "127.0.0.1:19470"
Stacks = dict[tuple[str, ...], int]


class _Cost(NamedTuple):
    """The CPU seconds for each hit: of the probed process, and of the daemon with its unwinder."""

    hits_per_second: float
    of_process: float
    of_daemon: float


def _sampling(folder: Path, pid: int) -> Daemon:
    event = {"event": "cpu-clock", "frequency": RATE}
    return tools.perfbpfd(folder, {"cpu": {"perf_event": event, "only": {"pid": pid}, "profile": "user"}})


def _seconds_in_kernel(daemon: Daemon) -> float:
    """Of its programs, while the kernel times those."""
    descriptors = "".join(path.read_text() for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir())
    return sum(map(int, re.findall(r"run_time_ns:\s*(\d+)", descriptors))) / 1e9


def _seconds_spent(daemon: Daemon) -> float:
    return _seconds_in_kernel(daemon) + sum(map(tools.cpu_seconds, with_unwinder(daemon.process.pid)))


def _marked(program: str, stacks: Stacks) -> Row:
    marked = sum(weight for frames, weight in stacks.items() if any(name.startswith("[") for name in frames))
    share, count = 100 * marked / sum(stacks.values()), sum(stacks.values())
    return Row(f"{program}: stacks that are not whole", "%", {"perfbpfd": share}, "1", 1, remark=f"of {count:,}")


def _hottest(program: str, own: Counter[str], peer: str, peers: Counter[str]) -> Iterator[Row]:
    """The remark has the difference that chance alone exceeds once in twenty times."""
    for name, _ in (own + peers).most_common(HOTTEST):
        shares = {tool: 100 * counts[name] / counts.total() for tool, counts in (("perfbpfd", own), (peer, peers))}
        both = (own[name] + peers[name]) / (own.total() + peers.total())
        error = 196 * math.sqrt(both * (1 - both) * (1 / own.total() + 1 / peers.total()))
        yield Row(f"{program}: samples in {name}", "%", shares, should_agree=True, remark=f"chance: {error:.1f}")


def _innermost(stacks: Stacks, name_of: Callable[[str], str | None]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for frames, weight in stacks.items():
        if name := next(filter(None, map(name_of, reversed(frames))), None):
            counts[name] += weight
    return counts


def _python_function(frame: str) -> str | None:
    """As both tools can spell it: without its class, its folder and its line."""
    found = re.fullmatch(r"(?:.*\.)?(\S+) \((?:.*/)?(\w+\.py|<template>)(?::\d+)?\)", frame)
    return found and f"{found[1]} ({found[2]})"


@contextlib.contextmanager
def _ended(*command: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.terminate()


def _py_spy(folder: Path, pid: int, seconds: int, *options: str) -> tuple[Stacks, float]:
    """Its stacks, and the CPU time that it took."""
    output, before = folder / "py-spy.txt", os.times()
    sh(f"{BIN}/py-spy record {' '.join(options)} -p {pid} -r {RATE} -d {seconds} -f raw -o {output}")
    return parse_folded(output.read_text()), sum(os.times()[2:4]) - sum(before[2:4])


@contextlib.contextmanager
def _busy_worker() -> Iterator[int]:
    """The id of gunicorn's one worker, while ab keeps that busy."""
    url = f"http://{ADDRESS}/page?count=20"
    with _ended(BIN / "gunicorn", "--chdir", WORKLOADS, "--bind", ADDRESS, "--timeout", 300, "shop:app") as server:
        wait_for(lambda: not subprocess.run(["ab", url], capture_output=True).returncode, "gunicorn to answer")
        [worker] = psutil.Process(server.pid).children()
        with _ended("ab", "-c", 4, "-n", 10**6, "-s", 300, url):
            yield worker.pid


def _agreement(folder: Path) -> Iterator[Row]:
    with _busy_worker() as pid:
        with _sampling(folder, pid) as daemon:
            time.sleep(SECONDS)
            own = folded(daemon, "cpu")
        peers, _ = _py_spy(folder, pid, SECONDS)
    yield _marked("gunicorn", own)
    yield from _hottest("gunicorn", _innermost(own, _python_function), "py-spy", _innermost(peers, _python_function))


def _instructions(folder: Path) -> Iterator[Row]:
    """In a guest where a second is 10^9 instructions. Both tools begin by reading the program's files."""
    with _busy_worker() as pid:
        with bpf.enable_run_time_statistics(), _sampling(folder, pid) as daemon:
            spent = [_seconds_spent(daemon)]
            for _ in range(2):
                time.sleep(COUNTED_SECONDS)
                samples = sum(folded(daemon, "cpu").values())
                spent.append(_seconds_spent(daemon))
            in_kernel = 1e6 * _seconds_in_kernel(daemon) / samples
        peers = [_py_spy(folder, pid, seconds, "--native")[1] for seconds in (COUNTED_SECONDS, 2 * COUNTED_SECONDS)]
    for which, own, peer in (
        ("first", spent[1] - spent[0], peers[0]),
        ("next", spent[2] - spent[1], peers[1] - peers[0]),
    ):
        figures = {"perfbpfd": own, "py-spy": peer}
        yield Row(f"gunicorn: the {which} {COUNTED_SECONDS} s", "G instructions", figures, "half of py-spy's", peer / 2)
    yield Row("gunicorn: the program, for each sample", "k instructions", {"perfbpfd": in_kernel})


def _javac(folder: Path) -> Iterator[Row]:
    """On this kernel, so the samples are a uprobe's, in the handler of a timer's signal."""
    library, recording = folder / "libticks.so", folder / "javac.jfr"
    sh(f"gcc -O2 -shared -fPIC -o {library} {WORKLOADS}/ticks.c")
    sh(f"javac -d {folder} {WORKLOADS}/Compiles.java")
    record = f"-XX:StartFlightRecording=filename={recording},settings=profile"
    java = "java", record, "-cp", folder, "Compiles", SECONDS, "-d", folder, *FOLDER.glob("*.java")
    with held("env", f"LD_PRELOAD={library}", *java) as process:
        profile = {"stacks": "user", "max_stacks": 60_000}
        probe = {"uprobe": f"{library}:tick", "only": {"pid": process.pid}, "profile": profile}
        with tools.perfbpfd(folder, {"cpu": probe}) as daemon:
            process.lines_until("its end")
            own = folded(daemon, "cpu")
    yield _marked("javac", own)
    # The last three frames are the handler's. The recorder samples a thread only while that runs Java.
    leaves: Counter[str] = Counter()
    for frames, weight in own.items():
        if "Compiles.main" in frames and re.fullmatch(r"[a-z]+(\.[\w$<>]+)+", frames[-4]):
            leaves[frames[-4]] += weight
    printed = sh(f"jfr print --events jdk.ExecutionSample --stack-depth 1 {recording}")
    recorded = Counter(re.findall(r'sampledThread = "main".*?stackTrace = \[\s*([^(\s]+)\(', printed, re.DOTALL))
    yield from _hottest("javac", leaves, "JFR", recorded)


def _cost_of_hit(folder: Path, python: str, pid: int, **stacks: object) -> _Cost:
    """Under a uprobe on a function of the interpreter's that most others call."""
    probe = {"uprobe": f"{python}:PyObject_GetAttr", "only": {"pid": pid}, **stacks}
    with tools.perfbpfd(folder, {"calls": probe}) as daemon:

        def look() -> tuple[float, float, float]:
            time.sleep(COUNTED_SECONDS)
            return daemon.scrape().value("calls_total"), tools.cpu_seconds(pid), _seconds_spent(daemon)

        hits, of_process, of_daemon = (after - before for before, after in zip(look(), look(), strict=True))
        if stacks:
            expect("lost stacks", folded(daemon, "calls").get(("[lost]",), 0), 0)
    return _Cost(hits / COUNTED_SECONDS, of_process / hits, of_daemon / hits)


def _cost_of_sample(folder: Path) -> Iterator[Row]:
    """On this kernel, so the samples are a uprobe's, in a private interpreter. The kernel's part slows that down."""
    python = shutil.copy(Path(sys.executable).resolve(), folder)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([python, WORKLOADS / "shop.py"], stdin=subprocess.PIPE, env=environment) as child:
        plain = _cost_of_hit(folder, python, child.pid)
        often = _cost_of_hit(folder, python, child.pid, profile="user", sample=OFTEN)
        every = round(plain.hits_per_second / BUSY_HOST)
        seldom = _cost_of_hit(folder, python, child.pid, profile="user", sample=every)
    in_kernel, outside = OFTEN * (often.of_process - plain.of_process), every * seldom.of_daemon
    yield Row("Flask: a sample, in the kernel", "CPU µs", {"perfbpfd": 1e6 * in_kernel})
    yield Row("Flask: a sample, in the daemon and the unwinder", "CPU µs", {"perfbpfd": 1e6 * outside})
    share = 100 * BUSY_HOST * (in_kernel + outside)
    yield Row("Flask: 19 samples per second on 64 CPUs", "% of a core", {"perfbpfd": share}, "3", 3)


def measure(folder: Path) -> Iterator[Row]:
    yield from _cost_of_sample(folder)
    yield from _javac(folder)
    for part, options in (("agreement", ()), ("instructions", tools.COUNTING_GUEST)):
        tools.in_guest("runtimes", folder / part, "--timeout", "3600", *options)
        yield from (Row(**row) for row in json.loads((folder / part).read_text()))


if __name__ == "__main__":
    name = Path(sys.argv[1]).name
    with tempfile.TemporaryDirectory() as scratch:
        rows = [asdict(row) for row in {"agreement": _agreement, "instructions": _instructions}[name](Path(scratch))]
    Path(os.environ["OUT"], name).write_text(json.dumps(rows))
