"""Profiles of gunicorn beside py-spy's, and of javac beside the flight recorder's, in a guest. And a sample's cost."""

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

import psutil

from benchmarks import tools
from benchmarks.results import Row, expect
from benchmarks.stacks import with_unwinder
from perfbpfd.kernel import bpf
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.profiles import folded, parse_folded
from tests.support.tracebacks import FOLDER

WORKLOADS = Path(__file__).resolve().parent / "workloads"
BIN = Path(sys.executable).parent
RATE, SECONDS, JAVA_SECONDS, HOTTEST = 19, 60, 240, 5
# The samples of a second, on 64 busy CPUs.
BUSY_HOST = 64 * RATE
ADDRESS = "127.0.0.1:19470"
Stacks = dict[tuple[str, ...], int]


def _sampling(folder: Path, rate: int, filter_: str) -> Daemon:
    event = {"event": "cpu-clock", "frequency": rate}
    return tools.perfbpfd(folder, {"cpu": {"perf_event": event, "filter": filter_, "profile": "user"}})


def _seconds_spent(daemon: Daemon) -> float:
    """By the daemon, its unwinder, and its programs while the kernel times those."""
    pid = daemon.process.pid
    descriptors = "".join(path.read_text() for path in Path(f"/proc/{pid}/fdinfo").iterdir() if path.exists())
    in_kernel = sum(map(int, re.findall(r"run_time_ns:\s*(\d+)", descriptors))) / 1e9
    return in_kernel + sum(map(tools.cpu_seconds, with_unwinder(pid)))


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


def _py_spy(folder: Path, pid: int, *options: str) -> tuple[Stacks, float]:
    """Its stacks, and the CPU time that it took."""
    output, before = folder / "py-spy.txt", os.times()
    sh(f"{BIN}/py-spy record {' '.join(options)} -p {pid} -r {RATE} -d {SECONDS} -f raw -o {output}")
    return parse_folded(output.read_text()), sum(os.times()[2:4]) - sum(before[2:4])


def _gunicorn(folder: Path) -> Iterator[Row]:
    url = f"http://{ADDRESS}/page?count=20"
    with _ended(BIN / "gunicorn", "--chdir", WORKLOADS, "--bind", ADDRESS, "--timeout", 300, "shop:app") as server:
        wait_for(lambda: not subprocess.run(["ab", url], capture_output=True).returncode, "gunicorn to answer")
        [worker] = psutil.Process(server.pid).children()
        with _ended("ab", "-c", 4, "-n", 10**6, "-s", 300, url):
            with bpf.enable_run_time_statistics(), _sampling(folder, RATE, f"pid == {worker.pid}") as daemon:
                # Like py-spy's, its cost includes reading the program's files.
                before = _seconds_spent(daemon)
                time.sleep(SECONDS)
                own = folded(daemon, "cpu")
                spent = _seconds_spent(daemon) - before
            _, peers_time = _py_spy(folder, worker.pid, "--native")
            peers, _ = _py_spy(folder, worker.pid)
    yield _marked("gunicorn", own)
    times = {"perfbpfd": spent, "py-spy": peers_time}
    yield Row(f"gunicorn: CPU time for {SECONDS} s", "s", times, "half of py-spy's", peers_time / 2)
    yield from _hottest("gunicorn", _innermost(own, _python_function), "py-spy", _innermost(peers, _python_function))


def _javac(folder: Path) -> Iterator[Row]:
    recording = folder / "javac.jfr"
    record = f"-XX:StartFlightRecording=filename={recording},settings=profile"
    with _sampling(folder, 47, "comm == java") as daemon:
        sources = f"-d {folder} {FOLDER}/Tracebacks.java"
        command = f"java {record} -cp {folder} Compiles {JAVA_SECONDS} {sources}"
        subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)
        own = folded(daemon, "cpu")
    yield _marked("javac", own)
    # The recorder samples a thread only while that runs Java.
    in_java = {frames: weight for frames, weight in own.items() if "Compiles.main" in frames and "." in frames[-1]}
    leaves = _innermost(in_java, lambda name: name)
    leaves = Counter({name: count for name, count in leaves.items() if re.fullmatch(r"[a-z]+(\.[\w$<>]+)+", name)})
    printed = sh(f"jfr print --events jdk.ExecutionSample --stack-depth 1 {recording}")
    recorded = Counter(re.findall(r'sampledThread = "main".*?stackTrace = \[\s*([^(\s]+)\(', printed, re.DOTALL))
    yield from _hottest("javac", leaves, "JFR", recorded)


def _cost_of_sample(folder: Path) -> Iterator[Row]:
    """On this kernel, so the hits are a uprobe's, at a function of a private interpreter that most others call."""
    python = shutil.copy(Path(sys.executable).resolve(), folder)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([python, WORKLOADS / "shop.py"], stdin=subprocess.PIPE, env=environment) as child:
        probe = {"uprobe": f"{python}:PyObject_GetAttr", "only": {"pid": child.pid}, "profile": "user", "sample": 40}
        with tools.perfbpfd(folder, {"calls": probe}) as daemon:

            def look() -> tuple[float, float]:
                time.sleep(SECONDS / 4)
                return _seconds_spent(daemon), daemon.scrape().value("calls_total") / 40

            (before, first), (after, last) = look(), look()
            expect("lost stacks", folded(daemon, "calls").get(("[lost]",), 0), 0)
    share = 100 * BUSY_HOST * (after - before) / (last - first)
    remark = f"from {(last - first) / (SECONDS / 4):,.0f} samples per second"
    yield Row(
        "Flask: 19 samples per second on 64 CPUs, outside the kernel",
        "% of a CPU",
        {"perfbpfd": share},
        "3",
        3,
        remark=remark,
    )


def measure(folder: Path) -> Iterator[Row]:
    yield from _cost_of_sample(folder)
    sh(f"javac -d {folder} {WORKLOADS}/Compiles.java")
    tools.in_guest("runtimes", folder / "rows.json", "--timeout", "1800")
    yield from (Row(**row) for row in json.loads((folder / "rows.json").read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(sys.argv[1]).with_name("Compiles.class"), scratch)
        rows = [asdict(row) for measured in (_gunicorn, _javac) for row in measured(Path(scratch))]
    Path(os.environ["OUT"], Path(sys.argv[1]).name).write_text(json.dumps(rows))
