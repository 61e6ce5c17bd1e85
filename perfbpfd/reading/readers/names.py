"""What the host calls the things that keys and events hold as numbers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import os
import pwd
import socket
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ProbeError
from perfbpfd.base.text import from_c, printable
from perfbpfd.host import privileges
from perfbpfd.host.kernel_addresses import AddressTable, Loads
from perfbpfd.host.reading import read_public
from perfbpfd.outputs.export.profile import UNKNOWN
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.values import NearestSymbol
from perfbpfd.reading.readers.base import NameNotReady, remember
from perfbpfd.reading.readers.cgroups import CgroupNames
from perfbpfd.reading.readers.lookup import Lookup
from perfbpfd.reading.readers.pods import PodNames
from perfbpfd.reading.stacks.messages import NameAddress
from perfbpfd.reading.stacks.unwinder import Unwinder

# In seconds: how long an event waits for a command line or a user, and how long the answer about a user or a
# user function is used before it is looked up again.
_LOOKUP_PATIENCE = 0.25
_KEEP_NAMES = 5.0
_ADDRESSES_PER_REQUEST = 512
_LONGEST_COMMAND_LINE = 4096
_HIGHEST_TASK_ID = (1 << 31) - 1
_MOST_READS_OF_SYMBOLS = 3
_MOST_LOADS = 1024
# In nanoseconds. No module goes and leaves its place to another as quickly as this.
_MODULES_STAY = 10**6
# The function that calls each module's init function.
_CALLER_OF_INITS = "do_one_initcall"
# What kallsyms gives as the module of a BPF program.
_BPF = "bpf"

log = logging.getLogger(__name__)


def _modules() -> list[list[bytes]]:
    """The name, the state and the address of each."""
    lines = map(bytes.split, (read_public(Path("/proc/modules")) or b"").splitlines())
    return [[fields[0], *fields[4:6]] for fields in lines]


class _Reading(NamedTuple):
    """The text of /proc/kallsyms, and the modules that were loaded when its reading began."""

    text: bytes
    modules: list[list[bytes]]


def _read_kallsyms() -> _Reading:
    """Raises ProbeError.

    The kernel serves that file page by page, and finds its place again by the number of a line. So the text may lack
    lines if a module comes or goes meanwhile, and is then read again.
    """
    for _ in range(_MOST_READS_OF_SYMBOLS):
        modules_before = _modules()
        text = read_public(Path("/proc/kallsyms")) or b""
        if _modules() == modules_before:
            break
    return _Reading(text, modules_before)


def _command_line(pid: int) -> str | None:
    import psutil

    try:
        return from_c(os.fsencode(" ".join(psutil.Process(pid).cmdline()))[:_LONGEST_COMMAND_LINE]) or None
    except (psutil.Error, OSError, ValueError):  # the process has gone
        return None


def _user(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):  # no user has this id
        return None


def _briefly(lookup: Lookup[int, str | None], key: int, otherwise: str | None = None) -> str | None:
    """Give a lookup a moment. A stuck process or name service can block one for good, and events must go on."""
    try:
        return lookup.get(key, _LOOKUP_PATIENCE) if lookup.search.done() else otherwise
    except NameNotReady:
        log.warning("a lookup of a command line or a user hangs; events go without until it ends")
        return otherwise


class HostNames:
    """The host's names, for threads that may wait for one. The loop must not, and uses `without_waiting`."""

    _may_wait = True

    def __init__(self, clock: Clock) -> None:
        self.cgroups = CgroupNames()
        self.pods = PodNames(clock)
        self.kernel_symbols: AddressTable | None = None
        self.bpf_symbol: Callable[[int, int | None], str | None] = lambda address, when: None
        self._reading_symbols = threading.Lock()
        self._modules: list[list[bytes]] = []
        self._modules_seen_at = 0
        # What uevents have told since the last reading: the name of each loaded module, and None for any that are lost.
        self._loads: deque[str | None] = deque(maxlen=_MOST_LOADS)
        # Within `sharing_kallsyms`, the readings that have been made. None at other times.
        self._readings: list[_Reading] | None = None
        self.interfaces: dict[int, str] = {}
        self.devices: dict[tuple[int, int], str] = {}
        self._sees_host_pids = privileges.in_initial_namespace("pid")
        self._kernel_stacks: Lookup[bytes, list[str]] = Lookup(
            "kernel stacks", lambda asked: ((stack, self.kernel_stack(stack, when)) for stack, when in asked.items())
        )
        self._module_functions: Lookup[int, str | None] = Lookup(
            "modules' functions", lambda asked: ((at, self._module_function(at, when)) for at, when in asked.items())
        )
        self._nearest_symbols: Lookup[tuple[int, ...], list[NearestSymbol | None]] = Lookup(
            "nearest symbols", lambda asked: ((at, self.nearest_symbols(at, when)) for at, when in asked.items())
        )
        self._user_symbols = Lookup("user functions", self._find_user_symbols, _KEEP_NAMES)
        self._command_lines: Lookup[int, str | None] = Lookup(
            "command lines", lambda pids: ((pid, _command_line(pid)) for pid in pids), keep=0
        )
        self._users: Lookup[int, str | None] = Lookup(
            "users", lambda uids: ((uid, _user(uid)) for uid in uids), _KEEP_NAMES
        )
        # They stand in while a slow name service is asked again.
        self._last_users: OrderedDict[int, str | None] = OrderedDict()
        self.unwinder = Unwinder(self._user_symbols.correct, self._user_symbols.forget)
        self.without_waiting = _WithoutWaiting(self)

    @contextlib.contextmanager
    def sharing_kallsyms(self) -> Iterator[None]:
        """Meanwhile, `read_symbols` uses what `read_kallsyms` has read. The text is slow to read, and large to keep."""
        self._readings = []
        try:
            yield
        finally:
            self._readings = None

    def read_kallsyms(self) -> bytes:
        """The text of /proc/kallsyms as it is now. Raises ProbeError."""
        reading = _read_kallsyms()
        if (readings := self._readings) is not None:
            readings.append(reading)
        return reading.text

    def note_loaded_module(self, module: str) -> None:
        """For any thread, at a module's uevent. If no reading shows it, its hits must not get another's names."""
        if self.kernel_symbols:
            self._loads.append(module)

    def note_lost_uevents(self) -> None:
        """For any thread, if some were dropped or nobody has listened yet. That matters if modules have changed."""
        with contextlib.suppress(ProbeError):
            if self.kernel_symbols is None or _modules() == self._modules:
                return
        self._loads.append(None)

    def _take_loads(self) -> Loads:
        taken = [self._loads.popleft() for _ in range(len(self._loads))]
        return Loads([module for module in taken if module], has_lost_any=None in taken)

    def read_symbols(self) -> AddressTable:
        """Bring `kernel_symbols` up to date. That is slow if modules have changed. Raises ProbeError."""
        with self._reading_symbols:
            modules = _modules()
            if self.kernel_symbols is None or modules != self._modules or self._loads:
                still_right = (each for each in self._readings or () if each.modules == modules)
                text, self._modules = next(still_right, None) or _read_kallsyms()
                # Taken after the reading, which is slow enough for the uevents from before it to have been heard.
                self.kernel_symbols = AddressTable(text, self.kernel_symbols, self._take_loads())
            return self.kernel_symbols

    def _fresh_symbols(self, table: AddressTable) -> AddressTable:
        """The table for an address outside the kernel proper. News of a module may still be on its way."""
        if time.monotonic_ns() - self._modules_seen_at < _MODULES_STAY:
            return self.kernel_symbols or table
        with contextlib.suppress(ProbeError):
            table = self.read_symbols()
            self._modules_seen_at = time.monotonic_ns()
        return table

    def _module_function(self, address: int, when: int) -> str | None:
        assert self.kernel_symbols
        symbol = self._fresh_symbols(self.kernel_symbols).function(address, when)
        return symbol.name if symbol else None

    def symbol(self, address: int) -> str | None:
        if name := self.bpf_symbol(address, None):
            return name
        if self.kernel_symbols is None:
            return None
        if (symbol := self.kernel_symbols.present(address)) and not symbol.module:
            return symbol.name
        if self._may_wait:
            return self._module_function(address, time.monotonic_ns())
        return self._module_functions.get(address)

    def nearest_symbols(self, addresses: tuple[int, ...], when: int | None = None) -> list[NearestSymbol | None]:
        """The symbol of any kind at each address, as things are now or were at a monotonic time."""
        found = [self._nearest_symbol(address, when) for address in addresses]
        if self.kernel_symbols is None or all(each and each.module in ("", _BPF) for each in found):
            return found
        if not self._may_wait:
            return self._nearest_symbols.get(addresses)
        self._fresh_symbols(self.kernel_symbols)
        return [self._nearest_symbol(address, when) for address in addresses]

    def _nearest_symbol(self, address: int, when: int | None) -> NearestSymbol | None:
        if name := self.bpf_symbol(address, when):
            return NearestSymbol(address, name, _BPF)
        symbol = self.kernel_symbols.nearest(address, when) if self.kernel_symbols else None
        return NearestSymbol(symbol.address, symbol.name, symbol.module) if symbol else None

    def kernel_stack(self, addresses: bytes, when: int | None = None) -> list[str]:
        """The functions of a stack, as things are now or were at a monotonic time."""
        if not self._may_wait:
            return self._kernel_stacks.get(addresses)
        returns = list(itertools.takewhile(bool, memoryview(addresses).cast("Q")))
        # A return address may lie just past its function, if that ends in a call.
        places = returns[:1] + [address - 1 for address in returns[1:]]
        table = self.kernel_symbols or self.read_symbols()
        # Nearly all stacks lie in the kernel proper, whose names never change.
        of_kernel = [symbol.name for symbol in map(table.present, places) if symbol and not symbol.module]
        if len(of_kernel) == len(places):
            return of_kernel
        of_programs = [self.bpf_symbol(place, when) for place in places]
        if len(of_kernel) + sum(map(bool, of_programs)) < len(places):
            table = self._fresh_symbols(table)
        may_be_init = _CALLER_OF_INITS in of_kernel or len(returns) * WORD == len(addresses)
        symbols = zip(of_programs, (table.function(place, when, may_be_init) for place in places), strict=True)
        return [known or (symbol.name if symbol else UNKNOWN.name) for known, symbol in symbols]

    def _find_user_symbols(self, asked: Iterable[NameAddress]) -> Iterator[tuple[NameAddress, str]]:
        """While there is no unwinder to answer, this gives nothing, and so the hits go on waiting."""
        left = iter(asked)
        while addresses := list(itertools.islice(left, _ADDRESSES_PER_REQUEST)):
            yield from zip(addresses, self.unwinder.names(addresses), strict=False)

    def user_symbol(self, pid: int, address: int, end_of_code: int) -> str | None:
        key = NameAddress(pid, address, end_of_code)
        name = next(iter(self.unwinder.names([key])), None) if self._may_wait else self._user_symbols.get(key)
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
        return self.cgroups.path(cgroup_id, self._may_wait)

    def has_cgroup(self, cgroup_id: int) -> bool:
        return self.cgroups.exists(cgroup_id, self._may_wait)

    def pod(self, uid: str) -> tuple[str, str] | None:
        return self.pods.pod(uid, self._may_wait)

    def container(self, pod_uid: str, container_id: str) -> str | None:
        return self.pods.container(pod_uid, container_id, self._may_wait)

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
        return _briefly(self._command_lines, pid) if self._sees_host_pids else None

    def user(self, uid: int) -> str | None:
        remember(self._last_users, uid, name := _briefly(self._users, uid, self._last_users.get(uid)))
        return name

    def searches(self) -> list[concurrent.futures.Future[Any]]:
        """They are done when every name that the loop has asked for so far is at hand, or has been looked for."""
        return [
            self.cgroups.lookup.search,
            self.pods.lookup.search,
            self._kernel_stacks.search,
            self._module_functions.search,
            self._nearest_symbols.search,
            self._user_symbols.search,
        ]

    def close(self, patience: float) -> None:
        for each in (
            self.cgroups,
            self.pods,
            self._kernel_stacks,
            self._module_functions,
            self._nearest_symbols,
            self._user_symbols,
            self._command_lines,
            self._users,
        ):
            each.close(patience)


class _WithoutWaiting(HostNames):
    """The same names for the loop. Where a label's is not at hand, this starts looking and raises NameNotReady."""

    _may_wait = False

    def __init__(self, names: HostNames) -> None:
        # Both share all their attributes, also those that are set later.
        self.__dict__ = names.__dict__
