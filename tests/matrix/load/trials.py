"""In a guest: run the loads against one daemon, and leave their rows in $OUT/load.json.

With every probe attached, an emulated guest is several times slower. So the daemon is reloaded for each subject, with
the probes that its loads name. Those of `whole_run` stay throughout.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from perfbpfd.probes.catalog import bundled
from tests.matrix.load import disks, units, whole_run
from tests.matrix.load.database import Database
from tests.matrix.load.loads import LOADS
from tests.matrix.load.rig import Rig, Scraper
from tests.matrix.load.rows import Row
from tests.support.counts import Verdict
from tests.support.daemon import Daemon, sh, wait_for

PROFILES = ("cpu_profile", "off_cpu", "slow_syscalls", "page_fault_profile", "lock_wait", "heap")
# The daemon must not keep a program that times itself from its CPU.
AT_IDLE_PRIORITY = ("chrt", "--idle", "0")
_WORST_FIRST = (Verdict.WRONG, Verdict.REFUSED, Verdict.UNCOUNTED, Verdict.BOOKED, Verdict.EXACT)


def prepare_host():
    units.make_slices()
    sh(f"modprobe -a {disks.MODULES} sch_netem tcp_diag")
    # The first two turn counters on. The last would give the daemon its share of a CPU whatever its priority.
    for setting, value in (("sched_schedstats", "1"), ("task_delayacct", "1"), ("sched_autogroup_enabled", "0")):
        Path("/proc/sys/kernel", setting).write_text(value)
    os.sched_setaffinity(0, units.FIRST_CPU)


def configuration(probes):
    only = {"only": {"cgroup": f"/{units.PROFILED_SLICE.relative_to(units.CGROUPS)}"}}
    limited = {probe: only for probe in PROFILES if probe in probes}
    return json.dumps({"event_log": "stdout", "inventory": False, "include": sorted(probes), "probes": limited})


def _failure(probe, remark):
    return Row(probe, "", "", "", "", Verdict.WRONG, remark)


def _rows_of(name, rig):
    """A load that fails makes its probes wrong, and does not stop the others."""
    rows, began = [], time.monotonic()
    try:
        with rig:
            for row in LOADS[name].run(rig):
                rows.append(row)
    except Exception as error:
        traceback.print_exc()
        rows += [_failure(probe, f"the load failed: {error!r}"[:300]) for probe in LOADS[name].probes]
    print(f"load {name} took {time.monotonic() - began:.0f} s", flush=True)
    return rows


def _reload(daemon, probes):
    reloads, began = daemon.log.count("reloaded: "), time.monotonic()
    daemon.write(configuration(probes))
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.log.count("reloaded: ") > reloads, lambda: f"a reload:\n{daemon.log}")
    print(f"reload took {time.monotonic() - began:.0f} s", flush=True)


def run_loads(daemon, names, folder, database):
    """Yields each row with the name of its load."""
    scraper = Scraper(daemon)
    first = scraper.read(whole_run.host_counters)
    for _, group in itertools.groupby(names, lambda name: LOADS[name].subject):
        of_subject = list(group)
        _reload(daemon, {*whole_run.PROBES, *(probe for name in of_subject for probe in LOADS[name].probes)})
        for probe, state, reason in scraper.read().metrics.by("probe_state", "probe", "state", "reason"):
            if state != "attached":
                yield "", _failure(probe, f"the probe is {state}: {reason}")
        for name in of_subject:
            yield from ((name, row) for row in _rows_of(name, Rig(scraper, folder / name, database)))
    yield from (("all", row) for row in whole_run.rows(first, scraper.read(whole_run.host_counters)))


def _summary(rows):
    """The worst verdict among some rows, and a few words on it."""
    worst = min(rows, key=lambda row: _WORST_FIRST.index(row.verdict))
    return worst.verdict, worst.remark and f"{worst.figure}: {worst.ours} of {worst.reference}; {worst.remark}"


def trials(folder, loads=(), probes=()):
    """Yields each probe's name, with its worst verdict and a few words. `loads` and `probes` narrow the run."""
    names = [name for name in loads or LOADS if not probes or set(probes) & set(LOADS[name].probes)]
    shown = set(probes or ([probe for name in names for probe in LOADS[name].probes] if loads else bundled()))
    rows = []
    prepare_host()
    # Some loads run as nobody.
    folder.chmod(0o755)
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Database(folder)) if any(LOADS[name].needs_database for name in names) else None
        daemon = stack.enter_context(Daemon(folder, configuration(whole_run.PROBES), prefix=AT_IDLE_PRIORITY))
        for name, row in run_loads(daemon, names, folder, database):
            if row.probe in shown:
                print(row.verdict.value, name, row.probe, row.figure, row.ours, row.reference, row.remark, sep=" | ")
                sys.stdout.flush()
                rows.append((name, row))
        print(daemon.log)
    unmatched = shown - {row.probe for _, row in rows}
    rows += [("", _failure(probe, "no load has a row for this probe")) for probe in unmatched]
    table = [{"load": name, **dataclasses.asdict(row)} for name, row in rows]
    Path(os.environ["OUT"], "load.json").write_text(json.dumps(table))
    for probe in sorted(shown):
        yield probe, _summary([row for _, row in rows if row.probe == probe])
