"""Finding and reading the file behind a mapping, even after its process has ended."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import stat
from collections.abc import Callable, Collection, Iterable, Iterator

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.base.errors import ProbeError
from perfbpfd.host import binaries
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.debug_files import open_image, stripped_symbols
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.limits import MOST_CPU_SECONDS
from perfbpfd.host.reading import status_of
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.reading.stacks.code import Code, ElfCode
from perfbpfd.reading.stacks.mappings import Mapping, present_mappings

VDSO = "[vdso]"


def _own_vdso() -> Image:
    """Every 64-bit process has the same."""
    [mapping] = [each for each in present_mappings(os.getpid()) if each.path == VDSO]
    fd = os.memfd_create("vdso")
    os.write(fd, ctypes.string_at(mapping.start, mapping.end - mapping.start))
    return Image(fd)


def _ways_to_open(mapping: Mapping, pids: Iterable[int]) -> Iterator[str]:
    """`pids` are the process and its ancestors. One of those, or some other process, may share its root."""
    pid, *ancestors = pids
    # This way stays open if the process ends meanwhile.
    if (status := status_of(mapping.path)) and status.st_dev == os.makedev(*mapping.device):
        yield mapping.path
    yield binaries.inside(f"/proc/{pid}/root", mapping.path)
    yield f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"
    yield mapping.path
    yield from (binaries.inside(f"/proc/{each}/root", mapping.path) for each in ancestors)
    yield from (binaries.inside(root, mapping.path) for root in binaries.other_roots())


def _is_mapped_file(status: os.stat_result | None, mapping: Mapping) -> bool:
    """An overlay gives its files another device, so that is no guide. A file written since is another file."""
    if status is None or not stat.S_ISREG(status.st_mode) or status.st_ino != mapping.inode:
        return False
    mapped_at = mapping.time + wall_clock_offset()
    return min(status.st_mtime_ns, status.st_ctime_ns) <= mapped_at


class Files:
    """Reads each file once. `note` is told which one is being read, so that it can be refused if that is fatal."""

    def __init__(self, refused: Collection[str], note: Callable[[str], None]) -> None:
        self._refused = refused
        self._note = note
        self._by_identity: dict[str, Code] = {}
        # What each inode has led to last. That serves once the file is gone.
        self._by_inode: dict[tuple[tuple[int, int], int, str], Code] = {}
        self._vdso: Code | None = None

    def code(self, mapping: Mapping, pids: Iterable[int]) -> Code:
        if mapping.path == VDSO:
            self._vdso = self._vdso or ElfCode(VDSO, _own_vdso(), None)
            return self._vdso if mapping.start >> 32 else Code(VDSO)
        inode, is_replaced = (mapping.device, mapping.inode, mapping.path), False
        with contextlib.suppress(ProbeError):  # a shortage
            for path in _ways_to_open(mapping, pids):
                status = status_of(path)
                if not _is_mapped_file(status, mapping):
                    is_replaced |= status is not None and status.st_ino == mapping.inode
                elif (copies := binaries.distinct((), [path])) and (code := self._read(copies[0], mapping.path)):
                    self._by_inode[inode] = code
                    return code
        return Code(mapping.path) if is_replaced else self._by_inode.setdefault(inode, Code(mapping.path))

    def _read(self, copy: Copy, path: str) -> Code | None:
        """None if it cannot be opened in this way just now."""
        if copy.identity in self._refused:
            return self._by_identity.setdefault(copy.identity, Code(path))
        if copy.identity not in self._by_identity:
            self._note(copy.identity)
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            try:
                image = open_image(copy)
                is_native = image.machine == MACHINE
                code = ElfCode(path, image, stripped_symbols(image, copy)) if is_native else Code(path)
            except (OSError, ProbeError):  # its process has just ended, or there is a shortage
                return None
            except Exception:  # a damaged file can raise anything
                code = Code(path)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
                self._note("")
            self._by_identity[copy.identity] = code
        return self._by_identity[copy.identity]
