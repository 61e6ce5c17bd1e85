"""Run the trials on each platform, and print one table. It fails if any cell has a wrong number."""

import argparse
import concurrent.futures
import os
import sys

from rich import box
from rich.console import Console
from rich.table import Table

from perfbpfd.probes.catalog import bundled
from tests.matrix.load.loads import LOADS
from tests.matrix.load.table import print_load_table
from tests.matrix.platforms import PLATFORMS
from tests.matrix.runs import RUNNERS
from tests.matrix.survey import GROUPS
from tests.support.counts import Verdict

LEGEND = """\
exact: equal to the workload's own count, or the kernel's.
booked: short, by no more than the probe's books and perfbpfd_probe_missed_total show.
uncounted: short, where the workload provokes skips and this kernel cannot count them.
refused: it does not run, and says why."""


def print_table(columns):
    rows = dict.fromkeys(row for column in columns.values() for row in column.cells)
    table = Table("", *columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(row, *(column.cells[row][0].value if row in column.cells else "" for column in columns.values()))
    Console(width=1000, markup=False).print(table)
    print(LEGEND)
    for name, column in columns.items():
        print(f"\n{name}: {column.description}")
        for row, (verdict, words) in column.cells.items():
            if verdict is not Verdict.EXACT:
                print(f"  {row}: {verdict.value}: {words}")


def main():
    by_name = {platform.name: platform for platform in PLATFORMS}
    parser = argparse.ArgumentParser("python -m tests.matrix", description=__doc__)
    parser.add_argument("--on", nargs="+", choices=by_name, default=list(by_name), help="the platforms; default all")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, help="the trials; default all")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=[], help="in the group load, only these loads")
    parser.add_argument("--probes", nargs="+", choices=bundled(), default=[], help="in it, only these probes' rows")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many platforms run at once")
    options = parser.parse_args()

    def run(name):
        column = RUNNERS[type(by_name[name])](by_name[name], options)
        print(f"{name}: {'passed' if column.passed else 'FAILED'}; see build/logs/matrix-{name}.log", flush=True)
        return column

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        columns = dict(zip(options.on, pool.map(run, options.on), strict=True))
    print_table(columns)
    if any(column.load_rows for column in columns.values()):
        print_load_table({name: column.load_rows for name, column in columns.items()})
    return 0 if all(column.passed for column in columns.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
