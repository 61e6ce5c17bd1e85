"""The instructions until each of the commands that look at a whole kernel has answered. They run in a guest."""

from __future__ import annotations

import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks import tools
from benchmarks.commands import MOMENT, until_answer
from benchmarks.results import Row
from tests.support.daemon import PERFBPFD

UNIT = "10⁹ instructions"
_instructions = functools.partial(until_answer, clock=tools.busy_seconds)
_FIRST_FRAME = f'interval:ms:{MOMENT * 1000:.0f} {{ printf("frame\\n"); exit(); }}'
# For each command with a bundled probe, a script that asks about the same.
_STARTS = {
    ("top", "runqueue_wait", "--json", "--count", 1, "--interval", MOMENT): """
        rawtracepoint:sched_wakeup, rawtracepoint:sched_wakeup_new { @woken[args.p->pid] = nsecs; }
        rawtracepoint:sched_switch /@woken[args.next->pid]/ {
            @[args.next->cgroups->dfl_cgrp->kn->id] = hist(nsecs - @woken[args.next->pid]);
            $_ = delete(@woken, args.next->pid);
        }""",
    ("profile", "cpu_profile", "--", "echo", "started"): "profile:hz:19 /pid/ { @[cgroup, kstack, ustack] = count(); }",
}


def measure(folder: Path) -> Iterator[Row]:
    # The guest has to run its own compiler, since that is a part of a cold start.
    tools.in_guest("kernel_commands", folder / "rows.json", "--kernel", tools.NEWER_KERNEL, "--icount")
    yield from (Row(**row) for row in json.loads((folder / "rows.json").read_text()))


def _beside_bpftrace(what: str, own: float, of_bpftrace: float) -> Row:
    return Row(what, UNIT, {"perfbpfd": own, "bpftrace": of_bpftrace}, "twice bpftrace's", 2 * of_bpftrace)


def _in_guest(cache: Path) -> Iterator[Row]:
    """The first of two tries brings the files into memory."""
    for pattern in ("kprobe:tcp_*", "uprobe:/usr/bin/bash:*"):
        times = (_instructions([*command, pattern], tries=2) for command in ([*PERFBPFD, "list"], ["bpftrace", "-l"]))
        yield _beside_bpftrace(f"`list {pattern}`", *times)
    for (name, probe, *options), script in _STARTS.items():
        of_bpftrace = _instructions(["bpftrace", "-q", "-e", script + _FIRST_FRAME], tries=2)
        command, what = [*PERFBPFD, name, probe, "--cache-dir", cache, *options], f"`{name} {probe}`"
        cold = _instructions(command, lambda: shutil.rmtree(cache, ignore_errors=True), tries=2)
        yield Row(f"{what}, cold", UNIT, {"perfbpfd": cold, "bpftrace": of_bpftrace})
        yield _beside_bpftrace(f"{what}, from the cache", _instructions(command, tries=1), of_bpftrace)
    for arguments in (("check",), ("programs",), ("doctor", "--json")):
        yield Row(f"`{arguments[0]}`", UNIT, {"perfbpfd": _instructions([*PERFBPFD, *arguments], tries=1)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for row in _in_guest(Path(scratch, "cache")):
            print(f"guest: {row.what}: {row.figures}", flush=True)
            rows.append(asdict(row))
    Path(os.environ["OUT"], Path(sys.argv[1]).name).write_text(json.dumps(rows))
