"""Private copies of a program's files, and runs of it that are as alike as can be."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon import wait_for

INPUTS = Path(__file__).parent / "inputs"
_LONGEST_RUN_SECONDS = 90
_READING_STANDARD_INPUT = "0 0x0 "


@dataclass(frozen=True)
class Program:
    """A command, and the files whose functions are probed. It runs in a folder with their copies and with INPUTS."""

    name: str
    command: str
    # Returns the originals, by the paths of their copies.
    probed: Callable[[], dict[str, Path]]
    # A shell script that puts whatever else it needs into the folder, before the copies are made.
    setup: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    # It stops to read its standard input, and only what it does after that is counted.
    waits: bool = False
    # Its threads race in more ways than the reference can bring about.
    races: bool = False
    # Only so many of its functions are probed, though refusals are counted among all. 0 is no limit.
    sample_size: int = 0


class Outcome(NamedTuple):
    """What a user sees of a run."""

    status: int
    output: bytes


def _debug_file(path):
    notes = subprocess.check_output(["readelf", "--notes", path], text=True, stderr=subprocess.DEVNULL)
    build_id = notes.partition("Build ID: ")[2].partition("\n")[0]
    return Path("/usr/lib/debug/.build-id", build_id[:2], f"{build_id[2:]}.debug")


def copy_without_dwarf(original, copy):
    """The copy has the symbols of any debug file, but no DWARF: no counter of instructions can see inlined calls."""
    copy.unlink(missing_ok=True)
    debug_file = _debug_file(original)
    sections = subprocess.check_output(["readelf", "--wide", "--sections", original], text=True)
    if debug_file.exists():
        subprocess.run(["eu-unstrip", "--output", copy, original, debug_file], check=True)
    else:
        shutil.copy(original, copy)
    if debug_file.exists() or ".debug_info" in sections:
        ways_to_debug_file = ["--remove-section=.gnu_debuglink", "--remove-section=.note.gnu.build-id"]
        subprocess.run(["objcopy", "--strip-debug", *ways_to_debug_file, copy], check=True, capture_output=True)
    copy.chmod(0o755)


class Stage:
    """A folder in which a program is ready to run. `files` has the probed copies, by their names."""

    def __init__(self, program, folder):
        self.program, self.folder, self.files = program, folder, {}
        shutil.copytree(INPUTS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        subprocess.run(["sh", "-ec", program.setup], cwd=folder, check=True)
        for path, original in program.probed().items():
            copy_without_dwarf(original, folder / path)
            self.files[Path(path).name] = folder / path

    @contextlib.contextmanager
    def _started(self, prefix, output):
        """Any run gets one CPU: programs adapt to how many they have, and ptrace is quickest so."""
        cpus = sorted(os.sched_getaffinity(0))
        command = ["taskset", "--cpu-list", str(cpus[os.getpid() % len(cpus)]), *prefix, *self.program.command.split()]
        environment = {"PATH": "/usr/bin", "LC_ALL": "C", "TZ": "UTC", "HOME": ".", **self.program.environment}
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with subprocess.Popen(command, cwd=self.folder, env=environment, **streams) as child:
            try:
                yield child
            finally:
                child.kill()

    def run(self, prefix=(), while_it_waits=None):
        """Runs it to its end. If it waits, `while_it_waits` is called then, with its process id."""
        with tempfile.TemporaryFile() as output, self._started(prefix, output) as child:
            if while_it_waits:
                wait_for(lambda: _is_waiting(child.pid))
                while_it_waits(child.pid)
            try:
                child.communicate(timeout=_LONGEST_RUN_SECONDS)
            except subprocess.TimeoutExpired:
                return Outcome(-signal.SIGKILL, b"it did not end")
            output.seek(0)
            return Outcome(child.returncode, output.read())


def _is_waiting(pid):
    """Whether one of a process's threads reads its standard input, and all sleep."""
    calls = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            calls.append((thread / "syscall").read_text())
    return any(call.startswith(_READING_STANDARD_INPUT) for call in calls) and "running\n" not in calls
