"""Probe every function that real programs call, counted and then timed, and compare with an independent counter."""

import argparse
import dataclasses
import functools
import logging
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.programs import report
from tests.programs.catalog import PROGRAMS
from tests.programs.oracle import examine
from tests.programs.probing import Mode
from tests.support.confinement import in_own_cgroup
from tests.support.daemon import ROOT

FOLDER = ROOT / "build" / "programs"


def _take_cpu(cpus):
    """Each worker, with all that it starts, keeps to a CPU of its own."""
    os.sched_setaffinity(0, {cpus.get()})
    logging.getLogger("perfbpfd").setLevel(logging.CRITICAL)


def _examine(name, is_sampled):
    """The verdicts, or None after an error, which does not stop the other programs. Also the seconds taken."""
    began = time.monotonic()
    program = PROGRAMS[name] if is_sampled else dataclasses.replace(PROGRAMS[name], sample_size=0)
    try:
        verdicts = examine(program, FOLDER)
    except Exception:
        traceback.print_exc()
        verdicts = None
    return verdicts, time.monotonic() - began


def _examine_all(names, jobs, is_sampled):
    """Prints each program's row, and writes its list. Returns the verdicts by program."""
    results, cpus, own_cpus = {}, multiprocessing.SimpleQueue(), sorted(os.sched_getaffinity(0))
    for worker in range(jobs):
        cpus.put(own_cpus[worker % len(own_cpus)])
    (FOLDER / "verdicts").mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, initializer=_take_cpu, initargs=(cpus,)) as workers:
        examined = workers.map(functools.partial(_examine, is_sampled=is_sampled), names)
        for name, (verdicts, seconds) in zip(names, examined, strict=True):
            if verdicts is None:
                print(f"{name} could not be examined", flush=True)
                continue
            results[name] = verdicts
            (FOLDER / "verdicts" / f"{name}.tsv").write_text(report.listing(verdicts))
            print(report.row(name, report.tally(verdicts), seconds), flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="make test-programs ARGS=", description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"by default all: {' '.join(PROGRAMS)}")
    parser.add_argument("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))), help="programs at once")
    parser.add_argument("--no-sample", action="store_true", help="probe all of Node's functions, which is slow")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no program named {', '.join(sorted(unknown))}")
    names = options.programs or list(PROGRAMS)
    # Whatever must be built is built now, with every CPU.
    for name in names:
        PROGRAMS[name].probed()

    began = time.monotonic()
    print(report.heading(), flush=True)
    with in_own_cgroup():
        results = _examine_all(names, options.jobs, is_sampled=not options.no_sample)
    if not results:
        return 1
    total = sum(map(report.tally, results.values()), Counter())
    print(report.row("total", total, time.monotonic() - began))
    for mode in Mode:
        print(f"\nRefused for {mode.value}: {total[f'refused {mode.value}'] / total['functions']:.2%}")
        print(*report.reasons(results, mode), sep="\n")
    print(f"\nThe functions that were not simply right are in {FOLDER.relative_to(ROOT)}/verdicts/.")
    failures = report.failures(total, is_whole=not options.programs)
    failures += [f"{name} was not examined" for name in names if name not in results]
    print(f"FAILED: {'; '.join(failures)}" if failures else "Passed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
