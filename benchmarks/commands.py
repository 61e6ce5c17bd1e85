"""How long each command takes until it has answered, on a small and on a large configuration."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import NoFigure, Row
from tests.support import postgres
from tests.support.daemon import PERFBPFD

TRIES = 3
# How many probes each configuration has. Each is another program.
SIZES = (1, 200)
# `top` shows its first frame after so many seconds. That time is taken off.
MOMENT = 0.05


def until_answer(
    command: Sequence[object],
    prepare: Callable[[], object] = lambda: None,
    tries: int = TRIES,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The seconds until a command prints its first line or ends, at best. It must succeed."""

    def once() -> float:
        prepare()
        began = clock()
        with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout
            process.stdout.readline()
            taken = clock() - began
            _, errors = process.communicate()
        if process.returncode:
            raise NoFigure(f"{command} has failed: {errors.decode()}")
        return taken

    return min(once() for _ in range(tries))


def _own(*arguments: object) -> float:
    return until_answer([*PERFBPFD, *arguments])


def _probes(program: Path, count: int) -> tools.Probes:
    return {
        f"probe{n}": {"uprobe": f"{program}:site{n % 20}", "labels": ["comm"], "histogram": f"arg0 + {n}"}
        for n in range(count)
    }


def _with_configuration(program: Path, count: int) -> Iterator[tuple[str, float]]:
    folder, probes = program.parent, _probes(program, count)
    config, cache = folder / "commands.yaml", folder / "commands"
    config.write_text(json.dumps({"probes": probes}))
    yield "`check --offline`", _own("check", "--offline", "--config", config)
    yield "`check`", _own("check", "--config", config)
    frame = ["top", "--json", "--count", 1, "--interval", MOMENT]
    top = [*PERFBPFD, *frame, "--config", config, "--cache-dir", cache]
    yield "`top`, cold", until_answer(top, lambda: shutil.rmtree(cache, ignore_errors=True), tries=1) - MOMENT
    yield "`top`, from the cache", until_answer(top, tries=1) - MOMENT
    with tools.perfbpfd(folder, probes) as daemon:
        control = ("--control", daemon.control)
        yield "`top` of a daemon", _own(*frame, *control) - MOMENT
        yield "`status`", _own("status", *control)
        yield "`reload`", _own("reload", *control)


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    for command in ("--version", "schema", "list"):
        yield Row(f"`{command}`", "s", {"perfbpfd": _own(command)})
    for binary in (Path("/usr/bin/bash"), postgres.program("postgres")):
        target = f"uprobe:{binary}:*"
        figures = {"perfbpfd": _own("list", target), "bpftrace": until_answer(["bpftrace", "-l", target])}
        yield Row(f"`list` of {binary.name}", "s", figures, "twice bpftrace's", 2 * figures["bpftrace"])
    for count in SIZES:
        for what, seconds in _with_configuration(program, count):
            yield Row(f"{what}, {count} {'probe' if count == 1 else 'probes'}", "s", {"perfbpfd": seconds})
