"""Resident memory with the inventory on, as it is by default. That watches the whole host, so this runs in a guest."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, twenty, workload
from benchmarks.results import Row, expect

# An emulated daemon takes long over the imports that follow its start.
SETTLING = 30


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("default_memory", workload.build("calls", folder))
    size = float((folder / "megabytes").read_text())
    yield Row("memory, 20 probes and the inventory, in a guest", "MB", {"perfbpfd": size}, "65", 65)


def _in_guest(program: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        tools.perfbpfd(Path(folder), twenty.for_perfbpfd(program), inventory=True) as daemon,
    ):
        twenty.call_each(program)
        time.sleep(SETTLING)
        twenty.check_perfbpfd(daemon)
        expect("the inventory is on", bool(daemon.scrape().value("bpf_programs")), True)
        Path(os.environ["OUT"], "megabytes").write_text(str(tools.with_front(tools.megabytes, daemon.process.pid)))


if __name__ == "__main__":
    _in_guest(Path(sys.argv[1]))
