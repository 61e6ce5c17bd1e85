"""The cgroup by which a probe knows a command and all its children."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
import time
from pathlib import Path

from perfbpfd.base.errors import HostError
from perfbpfd.host import privileges, processes
from perfbpfd.host.facts import Facts

_REMEDY = "limit the profile with --pid, or give --all to count every process"
_PREFIX = "perfbpfd-profile-"
# In seconds. A process that is ending cannot be moved, and keeps its cgroup busy until it has ended.
_REMOVAL_PATIENCE, _REMOVAL_PAUSE = 30.0, 0.01


def _cgroup_of(process: int | str) -> str:
    """The path of a process's cgroup v2. It is the root for as long as that hierarchy has not been used."""
    found = re.search(r"(?m)^0::(.*)$", os.fsdecode(Path(f"/proc/{process}/cgroup").read_bytes()))
    return found[1] if found else "/"


def _remove_tree(top: Path) -> None:
    """Remove a cgroup and those below it. Raises OSError if one has a process."""
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)


def _remove_abandoned(parent: Path) -> None:
    """Remove the empty cgroups of earlier runs that were killed."""
    for folder in parent.glob(f"{_PREFIX}*"):
        maker = folder.name.removeprefix(_PREFIX)
        if maker.isdecimal() and (int(maker) == os.getpid() or not processes.is_alive(int(maker))):
            with contextlib.suppress(OSError):
                _remove_tree(folder)


class CommandCgroup:
    """A new cgroup right below this process's own, so that the command keeps its unit and its limits."""

    def __init__(self) -> None:
        """Raises HostError."""
        root = Facts().cgroup_root
        if root is None:
            raise HostError("following a command needs cgroup v2, which is not mounted", f"mount it, {_REMEDY}")
        if not privileges.in_initial_namespace("cgroup"):
            raise HostError("following a command needs the host's cgroup namespace", f"run it there, {_REMEDY}")
        self.path = os.path.join(_cgroup_of("self"), f"{_PREFIX}{os.getpid()}")
        self._folder = Path(root + self.path)
        _remove_abandoned(self._folder.parent)
        try:
            self._folder.mkdir()
        except OSError as error:
            problem = f"cannot make the cgroup {self._folder} for the command: {error.strerror}"
            raise HostError(problem, f"run as root, {_REMEDY}") from None

    def add(self, pid: int) -> None:
        """Raises OSError."""
        (self._folder / "cgroup.procs").write_text(str(pid))

    def has(self, pid: int) -> bool:
        """Whether a child of this process is in it or below it, or was when it ended. It must not have been reaped."""
        return Path(_cgroup_of(pid)).is_relative_to(self.path)

    def cpu_seconds(self) -> float:
        """The CPU time that processes have used in it and below it."""
        counters = dict(line.split() for line in (self._folder / "cpu.stat").read_text().splitlines())
        return int(counters["usage_usec"]) / 1e6

    def terminate_all(self) -> set[int]:
        """Send SIGTERM to each of its processes, and return their ids."""
        pids = self._pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        return pids

    def _pids(self) -> set[int]:
        # A process that is outside this PID namespace is listed as 0.
        return set(processes.pids_below(self._folder)) - {0}

    def close(self) -> None:
        """Remove it. The processes that are left go on in this process's cgroup. Raises HostError."""
        # A further Ctrl-C waits until it has gone.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            self._empty_and_remove()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _empty_and_remove(self) -> None:
        deadline = time.monotonic() + _REMOVAL_PATIENCE
        while True:
            try:
                self._move_processes_out()
                _remove_tree(self._folder)
                return
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    problem = f"cannot remove the cgroup {self._folder}: {error.strerror}"
                    raise HostError(problem, "remove it with rmdir when its processes have ended") from None
            time.sleep(_REMOVAL_PAUSE)

    def _move_processes_out(self) -> None:
        for pid in self._pids():
            with contextlib.suppress(ProcessLookupError):
                (self._folder.parent / "cgroup.procs").write_text(str(pid))
