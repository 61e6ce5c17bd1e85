"""Samples of Debian's python3 and PostgreSQL beside perf's, and the unwinder's memory. It runs itself in a guest."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks import tools
from benchmarks.results import Row, expect
from benchmarks.stacks import with_unwinder
from tests.support import postgres
from tests.support.daemon import sh, wait_for
from tests.support.profiles import folded

# The two rates differ, so that the two tools do not keep sampling each other.
OWN_RATE, PERFS_RATE, SECONDS = 97, 101, 40
HOTTEST, PROGRAMS = 5, 200
PYTHON = f"""
import json, re, time, zlib
end = time.monotonic() + {SECONDS}
while time.monotonic() < end:
    text = json.dumps([{{"n": n, "words": sorted(map(str, range(n % 40)))}} for n in range(200)])
    json.loads(text), re.findall(r"[0-9]+", text), zlib.compress(text.encode())
"""
_USER_FRAME = re.compile(r"^\t *[0-9a-f]{1,12} (.+)", re.MULTILINE)
# perf adds a symbol's version to its name. A stub, which perf does not always name, stays apart from its function.
_VERSION = re.compile(r"@(?!plt$).*")
QUERY = "SELECT count(DISTINCT md5(n::text)), sum(n::numeric / 7) FROM generate_series(1, 2000) n"


def _perfs_stacks(data: Path, comm: str) -> list[list[str]]:
    """The names of each sample's user frames, from the leaf."""
    text = sh(f"perf script --no-inline --comms {comm} -F comm,ip,sym -i {data}")
    stacks = (_USER_FRAME.findall(sample) for sample in text.strip().split("\n\n"))
    return [stack or ["[unknown]"] for stack in stacks]


def _compare(folder: Path, comm: str, work: Callable[[], object]) -> Iterator[Row]:
    data = folder / f"{comm}.data"
    event = {"event": "cpu-clock", "frequency": OWN_RATE}
    record = f"perf record -N -a -m 16M -e cpu-clock -F {PERFS_RATE} --call-graph dwarf,32768 -o {data}"
    with tools.perfbpfd(
        folder, {"cpu": {"perf_event": event, "filter": f"comm == {comm}", "profile": "user"}}
    ) as daemon:
        with subprocess.Popen(record.split(), stderr=subprocess.DEVNULL) as recorder:
            wait_for(lambda: data.exists() and data.stat().st_size, "perf to start")
            work()
            recorder.send_signal(signal.SIGINT)
        own = [list(reversed(frames)) for frames, weight in folded(daemon, "cpu").items() for _ in range(weight)]
        expect("the profile's total", len(own), daemon.scrape().value("cpu_total"))
    samples = {"perfbpfd": own, "perf": _perfs_stacks(data, comm)}
    short = {
        tool: 100 * sum(stack[-1] != "_start" for stack in stacks) / len(stacks) for tool, stacks in samples.items()
    }
    yield Row(f"{comm}: stacks that do not reach _start", "%", short, "1", 1)
    leaves = {tool: Counter(_VERSION.sub("", stack[0]) for stack in stacks) for tool, stacks in samples.items()}
    # Of several names for one function, such as free and cfree, the two may choose differently.
    named = [name for name, _ in leaves["perf"].most_common() if name != "[unknown]" and name in leaves["perfbpfd"]]
    for name in named[:HOTTEST]:
        shares = {tool: 100 * leaves[tool][name] / len(samples[tool]) for tool in samples}
        yield Row(f"{comm}: samples in {name}", "%", shares, should_agree=True)


def _memory(folder: Path) -> Iterator[Row]:
    listed = sh("dpkg -L coreutils util-linux binutils procps e2fsprogs systemd tar grep git").split()
    files = {Path(name).resolve() for name in listed if "bin/" in name and Path(name).is_file()}
    programs = sorted(file for file in files if file.read_bytes().startswith(b"\x7fELF"))[:PROGRAMS]
    expect("the programs found", len(programs), PROGRAMS)
    probe = {"syscall": "exit_group", "labels": ["comm"], "profile": "user"}
    with tools.perfbpfd(folder, {"exits": probe}) as daemon:
        _, unwinder = with_unwinder(daemon.process.pid)
        before = tools.megabytes(unwinder)
        for program in programs:
            subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
        expect("the stacks' total", sum(folded(daemon, "exits").values()) >= PROGRAMS, True)
        yield Row("the unwinder, with its rings, at its start", "MB", {"perfbpfd": before})
        yield Row(f"the same after {PROGRAMS} different programs", "MB", {"perfbpfd": tools.megabytes(unwinder)})


def _in_guest(folder: Path) -> Iterator[Row]:
    (folder / "script").write_text(QUERY)
    yield from _compare(folder, "python3", lambda: subprocess.run(["/usr/bin/python3", "-c", PYTHON], check=True))
    with postgres.postgres() as server:
        bench = f"{postgres.program('pgbench')} -n -T {SECONDS} -f {folder}/script {server}"
        yield from _compare(folder, "postgres", lambda: sh(bench))
    yield from _memory(folder)


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("real_stacks", folder / "rows.json")
    yield from (Row(**row) for row in json.loads((folder / "rows.json").read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [asdict(row) for row in _in_guest(Path(scratch))]
    Path(os.environ["OUT"], Path(sys.argv[1]).name).write_text(json.dumps(rows))
