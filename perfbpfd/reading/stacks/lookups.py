"""What the daemon reads and opens for its unwinder. The unwinder is not trusted to name only what it needs."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import stat
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.base.errors import ProbeError
from perfbpfd.base.text import printable
from perfbpfd.base.worker import Worker
from perfbpfd.host import binaries, maps
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.fatal_files import FatalFiles
from perfbpfd.host.elf.handover import OpenFile, WantsDebugFiles, open_debug_files, open_if_binary
from perfbpfd.host.maps import Mapping
from perfbpfd.host.reading import link_target, names_in, read_if_allowed, status_of
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks.messages import (
    Found,
    MappedFile,
    Maps,
    PerfMap,
    Wanted,
    WantsMappedFile,
    WantsMaps,
    WantsMemory,
    WantsPerfMap,
)
from perfbpfd.reading.stacks.runtimes.libraries import open_memory

# In seconds: for one lookup, and for the mappings of all processes.
_PATIENCE, _SURVEY_PATIENCE = 10, 60
_MOST_DESCRIPTORS = 256
_MAJOR_OF_VIRTUAL_DEVICES = 0

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=1)
def _other_roots(second: int) -> list[str]:
    """Finding them takes a look at every process, so that is done once in a second at most."""
    return binaries.other_roots()


def _ways_to_open(mapping: Mapping, pids: tuple[int, ...]) -> Iterator[str]:
    """`pids` are the process and its ancestors. One of those, or some other process, may share its root."""
    # This way stays open if the process ends meanwhile.
    if (status := status_of(mapping.path)) and mapping.has_device_of(status):
        yield mapping.path
    for position, thread in enumerate(map(maps.living_thread, pids)):
        yield binaries.inside(f"/proc/{thread}/root", mapping.path)
        if position == 0:
            yield from (mapping.link_in(thread), mapping.path)
    yield from (binaries.inside(root, mapping.path) for root in _other_roots(int(time.monotonic())))


def _ways_to_memfd(mapping: Mapping, pids: tuple[int, ...]) -> Iterator[str]:
    """A memfd has no path. A process that runs it or holds it open leads to it, and that may be an ancestor."""
    for thread in map(maps.living_thread, pids):
        yield from (mapping.link_in(thread), f"/proc/{thread}/exe")
        descriptors = (f"/proc/{thread}/fd/{name}" for name in names_in(f"/proc/{thread}/fd")[:_MOST_DESCRIPTORS])
        yield from (each for each in descriptors if link_target(each) == mapping.path + maps.DELETED)


def _is_behind(mapping: Mapping, path: str, status: os.stat_result) -> bool:
    """Whether a path leads to the inode of a mapping. An overlay gives its files another device, so that is no guide.

    It may give another number too, after a copy-up or with `xino`. Only a mapping of the file then tells.
    """
    if status.st_ino == mapping.inode:
        return True
    if os.major(status.st_dev) != _MAJOR_OF_VIRTUAL_DEVICES or mapping.is_memfd:
        return False
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
        for copy in binaries.distinct((), [path]):
            if file := open_if_binary(copy, opened):
                return maps.identity_when_mapped(file.fd) == (mapping.device, mapping.inode)
    return False


def _open_mapped_file(wanted: WantsMappedFile, fatal: FatalFiles, opened: contextlib.ExitStack) -> MappedFile:
    """A file that has been written since is another file."""
    mapping, is_gone = wanted.mapping, True
    for path in (_ways_to_memfd if mapping.is_memfd else _ways_to_open)(mapping, wanted.pids):
        status = status_of(path)
        if status is None or not _is_behind(mapping, path, status):
            continue
        if min(status.st_mtime_ns, status.st_ctime_ns) > mapping.time + wall_clock_offset():
            is_gone = False
            continue
        for copy in binaries.distinct((), [path]):
            with contextlib.suppress(OSError):  # its process has just ended, or there is a shortage
                return MappedFile(None if fatal.refusal(copy.identity) else open_if_binary(copy, opened), is_gone=False)
    return MappedFile(None, is_gone)


def _open_perf_map(wanted: WantsPerfMap, fatal: FatalFiles, opened: contextlib.ExitStack) -> PerfMap:
    """Anybody can make a link in /tmp, to any file, so none is followed."""
    pid, began = wanted
    process = read_if_allowed(Path(f"/proc/{pid}/status")) or b""
    inner_pid, user = re.search(rb"^NSpid:.*\t(\d+)$", process, re.M), re.search(rb"^Uid:\t\d+\t(\d+)", process, re.M)
    root = f"/proc/{maps.living_thread(pid)}/root"
    own_path = f"{binaries.inside(root, '/tmp')}/perf-{int(inner_pid[1]) if inner_pid else pid}.map"
    file = None
    for path in (own_path, f"/tmp/perf-{pid}.map", f"{binaries.HOST_ROOT}/tmp/perf-{pid}.map"):
        with contextlib.suppress(OSError), Handle(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as place:
            status = os.fstat(place.fd)
            copy = Copy(path, f"{status.st_dev}-{status.st_ino}", own=False)
            if stat.S_ISREG(status.st_mode) and status.st_mtime_ns >= began and not fatal.refusal(copy.identity):
                handle = opened.enter_context(Handle(os.open(f"/proc/self/fd/{place.fd}", os.O_RDONLY | os.O_NONBLOCK)))
                file = OpenFile(copy, Descriptor(handle.fd))
                break
    return PerfMap(file, int(user[1]) if user else None)


def _subject(wanted: Wanted) -> str:
    """What a lookup would hang on."""
    match wanted:
        case WantsMappedFile(mapping):
            return "files on the device {}:{}".format(*mapping.device)
        case WantsDebugFiles(binary):
            return f"the debug files of {binary.path}"
    return f"the code of {'all processes' if wanted.pid is None else f'process {wanted.pid}'}"


class Lookups:
    """Makes one lookup at a time, on a thread that is left behind if a mount or a process makes it hang."""

    def __init__(self, fatal: FatalFiles) -> None:
        # The processes that are followed, or None for all.
        self.pids: frozenset[int] | None = frozenset()
        self._fatal = fatal
        self._worker = Worker("user files")
        self._hanging: dict[str, Future[Found]] = {}

    def _maps(self, pid: int | None) -> Maps:
        followed = binaries.all_pids() if self.pids is None else self.pids
        lines = {each: b"\n".join(maps.code_lines(each)) for each in (followed if pid is None else [pid])}
        return Maps({each: text for each, text in lines.items() if text})

    def _find(self, wanted: Wanted, opened: contextlib.ExitStack) -> Found:
        # ProbeError tells of a shortage, and ValueError of a path or a process that there cannot be.
        with contextlib.suppress(ProbeError, ValueError):
            match wanted:
                case WantsMaps(pid):
                    return Found(self._maps(pid))
                case WantsMappedFile():
                    return Found(_open_mapped_file(wanted, self._fatal, opened))
                case WantsDebugFiles():
                    return Found(open_debug_files(wanted, opened))
                case WantsMemory():
                    return Found(open_memory(wanted, opened))
                case WantsPerfMap():
                    return Found(_open_perf_map(wanted, self._fatal, opened))
        return Found(None)

    @contextlib.contextmanager
    def answer(self, wanted: Wanted) -> Iterator[Found]:
        """What is found, with its files open for the length of the block. Raises HostError for want of a thread."""
        subject, opened = _subject(wanted), contextlib.ExitStack()
        self._hanging = {other: lookup for other, lookup in self._hanging.items() if not lookup.done()}
        if subject in self._hanging:
            yield Found(None)
            return
        lookup = self._worker.submit(lambda: self._find(wanted, opened))
        is_late = bool(wait([lookup], _SURVEY_PATIENCE if wanted == WantsMaps(None) else _PATIENCE).not_done)
        if is_late:
            log.warning("reading %s hangs; user stacks may lack names until that ends", printable(subject))
            self._hanging[subject] = lookup
            self.close()
        try:
            yield Found(None) if is_late else lookup.result()
        finally:
            lookup.add_done_callback(lambda _: opened.close())

    def close(self) -> None:
        """End the thread. A later lookup starts another."""
        worker, self._worker = self._worker, Worker("user files")
        worker.close(patience=0)
