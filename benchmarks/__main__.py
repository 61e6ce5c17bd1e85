"""python -m benchmarks [MEASUREMENT]...: as root, measure perfbpfd beside its peers.

The exit status is 1 if a target is missed or a measurement gives no figure.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.results import NoFigure, Row, table
from tests.support.confinement import in_own_cgroup
from tests.support.daemon import ROOT

# Each is a module with a `measure`.
MEASUREMENTS = (
    "hits",
    "servers",
    "requests",
    "contention",
    "bystander",
    "timed_uprobe",
    "events",
    "stacks",
    "real_stacks",
    "runtimes",
    "outstanding",
    "scrape",
    "journal",
    "startup",
    "commands",
    "kernel_commands",
    "typed_check",
    "resting",
    "default_memory",
    "defaults",
    "kernel_maps",
    "wide_globs",
    "many_series",
    "many_probes",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=f"of {', '.join(MEASUREMENTS)}; default all")
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench", help="for results and plot (build/bench)")
    parser.add_argument("--report", action="store_true", help="measure nothing; show the results that --out holds")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MEASUREMENTS):
        parser.error(f"no measurement is named {', '.join(unknown)}; there are {', '.join(MEASUREMENTS)}")
    if os.geteuid() and not options.report:
        parser.error("measuring needs root; `make bench` asks for it")
    return options


def measure(name: str, result: Path) -> None:
    print(f"measuring {name}", file=sys.stderr)
    result.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="perfbpfd-bench-") as folder, in_own_cgroup():
        rows = list(importlib.import_module(f"benchmarks.{name}").measure(Path(folder)))
    result.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))


def main() -> int:
    options = parse_arguments()
    # Unwinding stops the tools that are running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    incomplete = False
    for name in options.names or MEASUREMENTS:
        result = options.out / f"{name}.json"
        try:
            if not options.report:
                measure(name, result)
        except NoFigure as error:
            print(f"{name}: {error}", file=sys.stderr)
            incomplete = True
        if result.exists():
            own_rows = [Row(**row) for row in json.loads(result.read_text())]
            print(f"{name}\n\n{table(own_rows)}\n", flush=True)
            rows += own_rows
    for row in rows:
        if row.is_missed:
            print(f"MISSED {row.shortfall}")
    if rows and not options.names:
        from benchmarks.plot import draw

        draw(rows, options.out / "performance.png")
        print(f"\nThe plot is {options.out / 'performance.png'}")
    return int(incomplete or any(row.is_missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
