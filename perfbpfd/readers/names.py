"""What the host calls things. Used on the loop, except where a method says otherwise."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import pwd
import socket
from collections.abc import Callable
from pathlib import Path

from perfbpfd.base.loop import Worker
from perfbpfd.base.text import from_c
from perfbpfd.host import privileges
from perfbpfd.host.kallsyms import AddressTable
from perfbpfd.readers.cgroups import CgroupNames

_LOOKUP_PATIENCE = 0.25
_LONGEST_COMMAND_LINE = 4096


def read_symbols() -> AddressTable:
    """Slow: for the worker."""
    try:
        return AddressTable(Path("/proc/kallsyms").read_bytes())
    except OSError:
        return AddressTable(b"")


def _command_line(pid: int) -> str | None:
    import psutil

    try:
        return from_c(os.fsencode(" ".join(psutil.Process(pid).cmdline()))[:_LONGEST_COMMAND_LINE]) or None
    except (psutil.Error, OSError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _user(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return None


class HostNames:
    def __init__(self) -> None:
        self.cgroups = CgroupNames()
        self.kernel_symbols: AddressTable | None = None
        self.bpf_symbol: Callable[[int], str | None] = lambda address: None
        self.interfaces: dict[int, str] = {}
        self.devices: dict[tuple[int, int], str | None] = {}
        self._sees_host_pids = privileges.in_initial_namespace("pid")
        self._lookup: concurrent.futures.Future[str | None] | None = None

    def symbol(self, address: int) -> str | None:
        if name := self.bpf_symbol(address):
            return name
        symbol = self.kernel_symbols.function(address) if self.kernel_symbols else None
        return symbol.name if symbol else None

    def interface(self, index: int) -> str | None:
        if index not in self.interfaces:
            with contextlib.suppress(OSError, OverflowError):
                self.interfaces[index] = from_c(os.fsencode(socket.if_indextoname(index)))
        return self.interfaces.get(index)

    def device(self, major: int, minor: int) -> str | None:
        if (major, minor) not in self.devices:
            with contextlib.suppress(OSError):
                self.devices[major, minor] = os.path.basename(os.readlink(f"/sys/dev/block/{major}:{minor}"))
        return self.devices.get((major, minor))

    def cgroup(self, cgroup_id: int) -> str | None:
        return self.cgroups.path(cgroup_id)

    def has_cgroup(self, cgroup_id: int) -> bool:
        return self.cgroups.exists(cgroup_id)

    def has_task(self, tid: int) -> bool:
        """Programs see the host's ids. From another pid namespace there is no telling, and every task lives."""
        try:
            if self._sees_host_pids and 0 < tid < 1 << 31:
                os.kill(tid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return True

    def command_line(self, pid: int) -> str | None:
        return self._briefly(functools.partial(_command_line, pid)) if self._sees_host_pids else None

    def user(self, uid: int) -> str | None:
        return self._briefly(functools.partial(_user, uid))

    @functools.cached_property
    def _looker(self) -> Worker:
        return Worker("lookups")

    def _briefly(self, lookup: Callable[[], str | None]) -> str | None:
        """A stuck process or name service can block these for good, and the loop must not wait."""
        if self._lookup and not self._lookup.done():
            return None
        self._lookup = self._looker.submit(lookup)
        try:
            return self._lookup.result(_LOOKUP_PATIENCE)
        except concurrent.futures.TimeoutError:
            return None
