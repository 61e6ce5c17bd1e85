"""Running the load generators, and reading their own figures."""

import json
import re
from collections import Counter, namedtuple

from tests.matrix.load import programs
from tests.matrix.load.units import output_of

# A system call as strace saw it. `error` is a name such as ENOENT, or None.
Call = namedtuple("Call", "name arguments result error")
_CALL = re.compile(r"^(\w+)\((.*)\) += (-?\d+|\?)(?: (E[A-Z_0-9]+))?", re.MULTILINE)


def stress_ng(options):
    """The command line. Without --no-oom-adjust, stress-ng would shield its own processes from the OOM killer."""
    return ["stress-ng", "--quiet", "--no-oom-adjust", *options.split()]


def fio(folder, *jobs):
    """Run jobs one after another, and return fio's report on each. A job is a pair of a unit and fio's options.

    A job's process enters its unit only once it is ready to open its file, so the unit has none of fio's own reading.
    """
    command = ["fio", "--output-format=json", "--bs=4k", "--clocksource=clock_gettime", "--disk_util=0", "--stonewall"]
    for number, (unit, options) in enumerate(jobs):
        enter = f"--exec_prerun=echo $PPID > {unit.path}/cgroup.procs; true"
        command += [f"--name=job{number}", enter, f"--cpus_allowed={unit.cpu_list}"]
        command += [f"--{option}" for option in options.split()]
    printed = output_of(*command, cwd=folder)
    return json.loads(printed[printed.index("{") :])["jobs"]


def fio_seconds(report, operation):
    """The time that a job's reads, writes or syncs took in all."""
    latency = report[operation]["lat_ns"]
    return latency["N"] * latency["mean"] / 1e9


def traced(unit, *command, only="all"):
    """Run a command in a unit under strace, and return its system calls and those of its children."""
    logs = unit.folder / f"{unit.name}.strace"
    logs.mkdir()
    options = ["--follow-forks", "--output-separately", f"--output={logs}/of", "--verbose=none", "--string-limit=0"]
    output_of("strace", *options, "--seccomp-bpf", f"--trace={only}", *unit.command(*command), cwd=unit.folder)
    # The first process only starts the command, from outside the unit.
    _, *threads = sorted(logs.iterdir(), key=lambda log: int(log.suffix[1:]))
    calls = [found for log in threads for found in _CALL.findall(log.read_text())]
    return [
        Call(name, text, None if result == "?" else int(result), error or None) for name, text, result, error in calls
    ]


def own_calls(unit, kind, step, count, *path):
    """Run a step of calls.c, built as that kind of program. Returns its calls by name, and their seconds in all."""
    lines = [line.split() for line in unit.run(programs.calls(kind), step, count, *path).splitlines()]
    return dict(Counter(name for name, _ in lines)), sum(int(nanoseconds) for _, nanoseconds in lines) / 1e9


def own_sockets(unit, step, *protocol):
    """Run a step of sockets.py, and return its figures."""
    return json.loads(unit.run(*programs.SOCKETS, step, *protocol))
