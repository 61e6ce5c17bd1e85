"""In a guest: run the trials of some groups, and leave their verdicts in $OUT/survey.json.

python3 -m tests.matrix.survey GROUP... [--loads LOAD...] [--probes PROBE...]

It does without pytest, which a guest of another architecture lacks.
"""

import argparse
import functools
import json
import os
import re
import tempfile
from pathlib import Path

from tests.matrix import crowded, interpreters, sources, stacks
from tests.matrix.load import trials as load
from tests.support.catalog_trials import TRIALS, catalog_daemon
from tests.support.counts import judge
from tests.support.stage import Stage


def catalog(folder):
    with Stage(folder) as stage, catalog_daemon(stage, folder) as daemon:
        for probe, trial in TRIALS.items():
            yield probe, judge(trial(daemon, stage), daemon.scrape(), probe)


# They run in this order. The last leaves modules loaded that the first needs to be absent.
GROUPS = {
    "catalog": catalog,
    "calm": sources.trials,
    "stacks": stacks.trials,
    "python": interpreters.trials,
    "crowded": crowded.trials,
    "load": load.trials,
}


def describe_host():
    """The kernel, its mode of preemption if it can have several, and its CPUs."""
    modes = Path("/sys/kernel/debug/sched/preempt")
    preemption = "preempt=" + re.search(r"\((\w+)\)", modes.read_text())[1] if modes.exists() else "fixed preemption"
    online, possible = (Path("/sys/devices/system/cpu", name).read_text().strip() for name in ("online", "possible"))
    return f"Linux {os.uname().release}, {preemption}, CPUs {online} of {possible}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("groups", nargs="*")
    for option in ("--loads", "--probes"):
        parser.add_argument(option, nargs="*", default=[])
    options = parser.parse_args()
    groups = {name: trials for name, trials in GROUPS.items() if name in options.groups}
    if "load" in groups:
        groups["load"] = functools.partial(load.trials, loads=options.loads, probes=options.probes)
    assert os.environ.get("PERFBPFD_DISPOSABLE_HOST") == "1", "run this with: make test-matrix"
    cells = {}
    for group, trials in groups.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, (verdict, words) in trials(Path(folder)):
                print(group, name, verdict.value, words, flush=True)
                cells[f"{group}: {name}"] = verdict, words
    Path(os.environ["OUT"], "survey.json").write_text(json.dumps({"host": describe_host(), "cells": cells}))


if __name__ == "__main__":
    main()
