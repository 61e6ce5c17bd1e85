"""What the host calls the things that keys and events hold as numbers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import pwd
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ProbeError
from perfbpfd.base.text import from_c, printable
from perfbpfd.base.worker import Worker
from perfbpfd.host import privileges
from perfbpfd.host.kallsyms import AddressTable
from perfbpfd.host.reading import read_public
from perfbpfd.outputs.export.profile import UNKNOWN
from perfbpfd.reading.readers.cgroups import CgroupNames
from perfbpfd.reading.readers.deferred import Deferred
from perfbpfd.reading.readers.pods import IfMissing, PodNames
from perfbpfd.reading.stacks.messages import NameAddress
from perfbpfd.reading.stacks.unwinder import Unwinder

_LOOKUP_PATIENCE = 0.25
_LONGEST_COMMAND_LINE = 4096
_HIGHEST_TASK_ID = (1 << 31) - 1
_MOST_READS_OF_SYMBOLS = 3

log = logging.getLogger(__name__)


def _modules() -> list[list[bytes]]:
    """The name, the state and the address of each."""
    lines = map(bytes.split, (read_public(Path("/proc/modules")) or b"").splitlines())
    return [[fields[0], *fields[4:6]] for fields in lines]


def _kallsyms_and_modules() -> tuple[bytes, list[list[bytes]]]:
    """The text of /proc/kallsyms, and the modules that were loaded when its reading began.

    The kernel serves that file page by page, and finds its place again by the number of a line. So the text may lack
    lines if a module comes or goes meanwhile, and is then read again.
    """
    for _ in range(_MOST_READS_OF_SYMBOLS):
        modules_before = _modules()
        text = read_public(Path("/proc/kallsyms")) or b""
        if _modules() == modules_before:
            break
    return text, modules_before


def _command_line(pid: int) -> str | None:
    import psutil

    try:
        return from_c(os.fsencode(" ".join(psutil.Process(pid).cmdline()))[:_LONGEST_COMMAND_LINE]) or None
    except (psutil.Error, OSError, ValueError):  # the process has gone
        return None


@functools.lru_cache(maxsize=1024)
def _user(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):  # no user has this id
        return None


class HostNames:
    """The host's names, for threads that may wait for one. The loop must not, and uses `without_waiting`."""

    def __init__(self, clock: Clock) -> None:
        self.cgroups = CgroupNames()
        self.pods = PodNames(clock)
        self.kernel_symbols: AddressTable | None = None
        self.bpf_symbol: Callable[[int, int | None], str | None] = lambda address, when: None
        self.unwinder = Unwinder()
        self._reading_symbols = threading.Lock()
        self._modules: list[list[bytes]] = []
        self.deferred = Deferred()
        self.interfaces: dict[int, str] = {}
        self.devices: dict[tuple[int, int], str] = {}
        self.without_waiting = _PromptNames(self, IfMissing.ASK_LATER)
        # For maps that are about to go, in which no hit can wait for the kubelet.
        self.for_last_reading = _PromptNames(self, IfMissing.GO_WITHOUT)
        self._sees_host_pids = privileges.in_initial_namespace("pid")
        self._lookups = Worker("lookups")
        self._last_lookup: concurrent.futures.Future[str | None] | None = None

    def read_symbols(self) -> AddressTable:
        """Bring `kernel_symbols` up to date. That is slow if modules have changed. Raises ProbeError."""
        with self._reading_symbols:
            if self.kernel_symbols is None or _modules() != self._modules:
                text, self._modules = _kallsyms_and_modules()
                self.kernel_symbols = AddressTable(text, self.kernel_symbols)
            return self.kernel_symbols

    def symbol(self, address: int) -> str | None:
        if name := self.bpf_symbol(address, None):
            return name
        symbol = self.kernel_symbols.function(address) if self.kernel_symbols else None
        return symbol.name if symbol else None

    def nearest_symbol(self, address: int) -> tuple[int, str, str] | None:
        """The address, the name and the module of the last symbol of any kind that is not above an address."""
        if name := self.bpf_symbol(address, None):
            return address, name, "bpf"
        symbol = self.kernel_symbols.nearest(address) if self.kernel_symbols else None
        return (symbol.address, symbol.name, symbol.module) if symbol else None

    def kernel_stack_job(self, addresses: bytes, when: int | None = None) -> Callable[[], list[str]]:
        """A job that names a stack as things are now, or were at a monotonic time. Only the job is slow."""
        returns = list(itertools.takewhile(bool, memoryview(addresses).cast("Q")))
        # A return address may lie just past its function, if that ends in a call.
        places = returns[:1] + [address - 1 for address in returns[1:]]
        of_programs = [self.bpf_symbol(place, when) for place in places]

        def job() -> list[str]:
            table = self.kernel_symbols or self.read_symbols()
            others = [table.function(place) for place, known in zip(places, of_programs, strict=True) if not known]
            if not all(symbol and not symbol.module for symbol in others):
                # News of a module may still be on its way.
                with contextlib.suppress(ProbeError):
                    table = self.read_symbols()
            symbols = zip(of_programs, map(table.function, places), strict=True)
            return [known or (symbol.name if symbol else UNKNOWN.name) for known, symbol in symbols]

        return job

    def kernel_stack(self, addresses: bytes, when: int | None = None) -> list[str]:
        return self.kernel_stack_job(addresses, when)()

    def user_symbol(self, pid: int, address: int, end_of_code: int) -> str | None:
        name = self.unwinder.name(NameAddress(pid, address, end_of_code))
        return name and printable(name)

    def user_stack(self, ticket: int) -> list[str] | None:
        frames = self.unwinder.stack(ticket)
        return None if frames is None else [printable(frame.name) for frame in reversed(frames)]

    def interface(self, index: int) -> str | None:
        try:
            return self.interfaces.get(index) or self.interfaces.setdefault(
                index, from_c(os.fsencode(socket.if_indextoname(index)))
            )
        except (OSError, OverflowError):  # there is no such interface
            return None

    def device(self, major: int, minor: int) -> str | None:
        try:
            return self.devices.get((major, minor)) or self.devices.setdefault(
                (major, minor), os.path.basename(os.readlink(f"/sys/dev/block/{major}:{minor}"))
            )
        except OSError:  # there is no such device
            return None

    def cgroup(self, cgroup_id: int) -> str | None:
        return self.cgroups.path(cgroup_id, may_wait=True)

    def has_cgroup(self, cgroup_id: int) -> bool:
        return self.cgroups.exists(cgroup_id, may_wait=True)

    def pod(self, uid: str) -> tuple[str, str] | None:
        return self.pods.pod(uid, IfMissing.WAIT_BRIEFLY)

    def container(self, pod_uid: str, container_id: str) -> str | None:
        return self.pods.container(pod_uid, container_id, IfMissing.WAIT_BRIEFLY)

    def has_task(self, tid: int) -> bool:
        """Programs see the host's ids. From another pid namespace there is no telling, and every task lives."""
        if not self._sees_host_pids or not 0 < tid <= _HIGHEST_TASK_ID:
            return True
        try:
            os.kill(tid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True

    def command_line(self, pid: int) -> str | None:
        return self._briefly(functools.partial(_command_line, pid)) if self._sees_host_pids else None

    def user(self, uid: int) -> str | None:
        return self._briefly(functools.partial(_user, uid))

    def _briefly(self, lookup: Callable[[], str | None]) -> str | None:
        """Give a lookup a moment. A stuck process or name service can block one for good, and events must go on."""
        if self._last_lookup and not self._last_lookup.done():
            return None
        self._last_lookup = self._lookups.submit(lookup)
        try:
            return self._last_lookup.result(_LOOKUP_PATIENCE)
        except concurrent.futures.TimeoutError:
            log.warning("a lookup of a command line or a user hangs; events go without until it ends")
            return None

    def searches(self) -> list[concurrent.futures.Future[Any]]:
        """They are done when every name that the loop has asked for so far is at hand, or has been looked for."""
        return [self.cgroups.search, self.pods.search, self.deferred.latest]

    def close(self, patience: float) -> None:
        self.deferred.close(patience)
        self.cgroups.close(patience)
        self.pods.close(patience)
        self._lookups.close(patience)


class _PromptNames:
    """The same names for the loop. Where one is not at hand, this starts looking for it and raises NameNotReady."""

    def __init__(self, names: HostNames, if_pod_is_missing: IfMissing) -> None:
        self._if_pod_is_missing = if_pod_is_missing
        self._names = names
        self._cgroups = names.cgroups
        self.symbol = names.symbol
        self.nearest_symbol = names.nearest_symbol
        self.interface = names.interface
        self.device = names.device
        self.has_task = names.has_task

    def kernel_stack(self, addresses: bytes) -> list[str]:
        return self._names.deferred.result(addresses, lambda: self._names.kernel_stack_job(addresses))

    def user_symbol(self, pid: int, address: int, end_of_code: int) -> str | None:
        job = functools.partial(self._names.user_symbol, pid, address, end_of_code)
        return self._names.deferred.result(job.args, lambda: job)

    def user_stack(self, ticket: int) -> list[str] | None:
        raise AssertionError("only events have a user stack, and such events are printed off the loop")

    def cgroup(self, cgroup_id: int) -> str | None:
        return self._cgroups.path(cgroup_id, may_wait=False)

    def has_cgroup(self, cgroup_id: int) -> bool:
        return self._cgroups.exists(cgroup_id, may_wait=False)

    def pod(self, uid: str) -> tuple[str, str] | None:
        return self._names.pods.pod(uid, self._if_pod_is_missing)

    def container(self, pod_uid: str, container_id: str) -> str | None:
        return self._names.pods.container(pod_uid, container_id, self._if_pod_is_missing)

    def command_line(self, pid: int) -> str | None:
        raise AssertionError("only events have a command line, and such events are printed off the loop")

    def user(self, uid: int) -> str | None:
        raise AssertionError("only events have a user, and such events are printed off the loop")
