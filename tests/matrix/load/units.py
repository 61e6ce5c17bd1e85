"""A cgroup that is named as systemd names a unit's, and in which a load runs alone."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from tests.matrix.load import programs
from tests.support.daemon import PATIENCE, wait_for

CGROUPS = Path("/sys/fs/cgroup")
SLICE = CGROUPS / "load.slice"
# An emulated processor is too slow to unwind every stack, so probes with a profile see only the units in here.
PROFILED_SLICE = SLICE / "load-profiled.slice"
# Emulated CPUs take turns, of up to 0.1 s each, and a program's clock runs on meanwhile. So the trials, the daemon and
# the programs that time themselves share the first CPU, and the others stay idle unless a load wants them.
ALL_CPUS = tuple(sorted(os.sched_getaffinity(0)))
FIRST_CPU, LAST_CPU = ALL_CPUS[:1], ALL_CPUS[-1:]


def make_slices():
    for cgroup in (CGROUPS, SLICE, PROFILED_SLICE):
        cgroup.mkdir(exist_ok=True)
        (cgroup / "cgroup.subtree_control").write_text("+cpu +memory +io")


def output_of(*command, check=True, **options):
    """Run a command to its end, and return its standard output."""
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert not (check and done.returncode), f"{' '.join(command)}: {done.returncode}: {done.stderr or done.stdout}"
    return done.stdout


def number_in(file, name):
    """The number that follows a name at the start of a line."""
    return int(re.search(rf"^{name}\s+(\d+)", Path(file).read_text(), re.MULTILINE)[1])


class Unit:
    """Its commands run in `folder`, on `cpus`, and in the network namespace `network` if there is one."""

    def __init__(self, name, folder, profiled=False, network=None, cpus=ALL_CPUS):
        self.name = f"{name}.service"
        self.path = (PROFILED_SLICE if profiled else SLICE) / self.name
        self.folder = folder
        self.cpu_list = ",".join(map(str, cpus))
        self._prefix = (*(network.prefix if network else ()), "taskset", "--cpu-list", self.cpu_list)
        self._report = folder / f"{name}.faults"
        self._started = []
        self.path.mkdir()

    def command(self, *command):
        """The command line that runs a command in the unit."""
        return [str(word) for word in (*self._prefix, programs.in_unit(), self.path, self._report, *command)]

    def run(self, *command, check=True):
        return output_of(*self.command(*command), check=check, cwd=self.folder)

    def start(self, *command, **options):
        """Leave a command running, at most until the unit is removed."""
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "text": True, **options}
        self._started.append(subprocess.Popen(self.command(*command), cwd=self.folder, **options))
        return self._started[-1]

    def set(self, file, value):
        (self.path / file).write_text(str(value))

    def statistic(self, file, name):
        """A number that the kernel keeps in a file of the cgroup."""
        return number_in(self.path / file, name)

    def faults(self, kind):
        """`min_flt` or `maj_flt` of the command that ended last, with its children."""
        return number_in(self._report, kind)

    def threads(self):
        return [int(thread) for thread in (self.path / "cgroup.threads").read_text().split()]

    def freeze(self):
        """Stop every thread, so that the kernel's figures and the daemon's can be read as of one moment."""
        self.set("cgroup.freeze", 1)
        wait_for(lambda: self.statistic("cgroup.events", "frozen"), f"{self.name} to freeze")

    def thaw(self):
        self.set("cgroup.freeze", 0)

    def kill(self):
        self.set("cgroup.kill", 1)
        wait_for(lambda: not self.statistic("cgroup.events", "populated"), f"{self.name} to empty")
        for process in self._started:
            with contextlib.suppress(BrokenPipeError), process:
                pass

    def remove(self):
        self.kill()
        self.path.rmdir()
