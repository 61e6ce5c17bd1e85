"""Telling files apart as the kernel's uprobes do: by the inode that holds their pages.

Two uprobes on one inode count each call twice, and one on another inode counts none. Without the privilege or the BTF
to ask the kernel, a file's number, size and time stand in for its inode.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.host import maps, privileges
from perfbpfd.host.btf import FUNC, Btf
from perfbpfd.host.reading import raise_if_temporary, status_of
from perfbpfd.kernel import mapped_inodes
from perfbpfd.kernel.mapped_inodes import MappedInode
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.types import Struct

# An identity is the name of an inode, which has this many digits, and then a checksum of its content.
NAME_LENGTH = 12
_NO_BINARY = "0" * 8
_MINOR_BITS = 20
_CHUNK_BYTES, _MOST_BYTES_SUMMED, _MOST_CHECKSUMS = 1 << 18, 1 << 28, 4096
# A file's times move in ticks, so for this long it can change again and keep them.
_TICK_NS = 20_000_000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Stamp(NamedTuple):
    """What `stat` says of a path. It changes when that leads to another file or content, and at some other times."""

    device: int
    number: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @classmethod
    def at(cls, path: str) -> Stamp | None:
        """None unless there is a regular file."""
        status = status_of(path)
        return cls.of(status) if status and stat.S_ISREG(status.st_mode) else None


class File(NamedTuple):
    """A regular file, as one path shows it."""

    # A name for its inode. It holds for as long as anything maps, probes or watches the file.
    inode: str
    checksum: str
    stamp: Stamp
    # The inode's own, which an overlay or btrfs hides from `stat`.
    device: int
    number: int
    # Whether the kernel has named the inode.
    is_exact: bool

    @property
    def identity(self) -> str:
        return self.inode + self.checksum

    @property
    def may_be_binary(self) -> bool:
        return self.checksum != _NO_BINARY


@functools.cache
def _layout() -> tuple[int, dict[str, int]] | None:
    """What the iterator's program must know of this kernel, or None if that does not tell."""
    btf = Btf.read(Path("/sys/kernel/btf/vmlinux"))
    if not (btf and (iterator := btf.find(mapped_inodes.ITERATOR, FUNC))):
        return None
    offsets = {}
    for field in mapped_inodes.FIELDS:
        struct, name = field.split(".")
        holder = btf.named(f"struct {struct}")
        if not (isinstance(holder, Struct) and (member := holder.member(name))):
            return None
        offsets[field] = member.bit_offset // 8
    return iterator, offsets


class _SharedProgram:
    """The iterator's program. It is loaded at its first use, and stays while any thread is in a block of `held`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._program: Handle | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep the program over many questions, so that each need not load it."""
        with self._lock:
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._program and not self._holders:
                    self._program.close()
                    self._program = None

    def get(self) -> Handle | None:
        """None if the kernel cannot be asked. Raises OSError or ProbeError if there is a shortage."""
        with self._lock:
            if self._program is None and privileges.may_trace() and (layout := _layout()):
                with _unless_shortage():
                    self._program = mapped_inodes.load(*layout)
            return self._program


_shared = _SharedProgram()
held = _shared.held
_checksums: dict[tuple[object, ...], str] = {}


@contextlib.contextmanager
def _unless_shortage() -> Iterator[None]:
    """Ignore an error that would only come again."""
    try:
        yield
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise


def _name(*parts: int) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:NAME_LENGTH]


def _exact_name(inode: MappedInode) -> str:
    return _name(inode.address, inode.device, inode.number, inode.generation)


def _likely_name(stamp: Stamp) -> str:
    """An overlay changes a file's device, and may change the upper half of its number."""
    return _name(stamp.number & 0xFFFFFFFF, stamp.size, stamp.modified)


def _sum_content(file: Handle, stamp: Stamp) -> str:
    # The kernel's own files mostly have the size 0, and to read one of those can have effects.
    if not stamp.size or os.pread(file.fd, 4, 0) != b"\x7fELF":
        return _NO_BINARY
    if stamp.size > _MOST_BYTES_SUMMED:
        return _name(stamp.size, stamp.modified)[: len(_NO_BINARY)]
    checksum = 0
    for offset in range(0, stamp.size, _CHUNK_BYTES):
        checksum = zlib.crc32(os.pread(file.fd, _CHUNK_BYTES, offset), checksum)
    return f"{checksum or 1:08x}"


def _checksum(file: Handle, inode: str, stamp: Stamp) -> str:
    """A text that changes with a binary's content, and not when it is only touched."""
    key = inode, stamp.size, stamp.modified, stamp.changed
    if known := _checksums.get(key):
        return known
    may_change_unseen = abs(time.time_ns() - stamp.changed) < _TICK_NS
    checksum = _sum_content(file, stamp)
    if len(_checksums) >= _MOST_CHECKSUMS:
        _checksums.clear()
    if not may_change_unseen:
        _checksums[key] = checksum
    return checksum


def identify(place: Handle) -> File:
    """The file that was opened with O_PATH. Raises OSError or ProbeError if there is a shortage."""
    status = os.fstat(place.fd)
    stamp = Stamp.of(status)
    with held(), _unless_shortage():
        if stat.S_ISREG(status.st_mode) and (program := _shared.get()):
            with Handle(os.open(f"/proc/self/fd/{place.fd}", os.O_RDONLY | os.O_NONBLOCK)) as file:
                if inode := mapped_inodes.of_file(program, file):
                    name, device = _exact_name(inode), os.makedev(*divmod(inode.device, 1 << _MINOR_BITS))
                    return File(name, _checksum(file, name, stamp), stamp, device, inode.number, is_exact=True)
    return File(_likely_name(stamp), "f" * len(_NO_BINARY), stamp, stamp.device, stamp.number, is_exact=False)


def file_at(path: str) -> File | None:
    """The regular file at a path, if there is one within reach. Raises ProbeError if there is a shortage."""
    try:
        with Handle(os.open(path, os.O_PATH)) as place:
            return identify(place) if stat.S_ISREG(os.fstat(place.fd).st_mode) else None
    except OSError as error:
        raise_if_temporary(path, error)
        return None


def mapped_by(pid: int) -> dict[int, str]:
    """The name of the inode behind each of a process's mappings, by its start. Raises ProbeError in a shortage."""
    try:
        with held():
            if program := _shared.get():
                found = mapped_inodes.of_process(program, pid)
                names = {address: _exact_name(each) for address, each in {it.address: it for it in found}.items()}
                return {each.start: names[each.address] for each in found}
    except OSError as error:
        raise_if_temporary(f"the mappings of process {pid}", error)
    code = maps.parse(b"\n".join(maps.code_lines(pid)))
    return {each.start: _likely_name(stamp) for each in code if (stamp := Stamp.at(each.link_in(pid)))}
