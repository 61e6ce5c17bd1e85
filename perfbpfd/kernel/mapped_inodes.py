"""The inodes behind a process's mappings, read by a BPF iterator.

A uprobe belongs to that inode. No system call names it: an overlay shows its own in its place, and the snapshots of a
btrfs volume share their device and their inode numbers in /proc.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import Helper, Opcode, assemble
from perfbpfd.kernel.syscalls import Handle

# The function that stands for the iterator in BTF, and the fields whose offsets the program needs.
ITERATOR = "bpf_iter_task_vma"
FIELDS = (
    "task_struct.tgid", "vm_area_struct.vm_start", "vm_area_struct.vm_file", "file.f_inode",
    "inode.i_ino", "inode.i_generation", "inode.i_sb", "super_block.s_dev",
)  # fmt: skip
_RESULT, _FIRST, _SECOND, _THIRD, _CONTEXT, _STRUCT, _FRAME = 0, 1, 2, 3, 6, 7, 10
# struct bpf_iter__task_vma
_META, _TASK, _MAPPING = 0, 8, 16
_RECORD = struct.Struct("=6Q")
_PROT_NONE, _MAP_FAILED = 0, -1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long
_libc.mmap.argtypes = [ctypes.c_long] * 6
_libc.munmap.argtypes = [ctypes.c_long] * 2


class MappedInode(NamedTuple):
    """One mapping of a file."""

    pid: int
    start: int
    # The rest is of the kernel's struct inode. Its device has the minor number in the lowest 20 bits.
    address: int
    number: int
    generation: int
    device: int


def load(iterator_id: int, offsets: Mapping[str, int]) -> Handle:
    """The program, which writes a MappedInode for each mapping of a file."""

    def follow(holder: int, offset: int) -> list[tuple[object, ...]]:
        return [(Opcode.LOAD_WORD, _STRUCT, holder, offset), (Opcode.JUMP_IF_EQUAL, _STRUCT, 0, "end")]

    def store(name: str, register: int) -> tuple[int, ...]:
        return Opcode.STORE_WORD, _FRAME, register, 8 * MappedInode._fields.index(name) - _RECORD.size

    def copy(name: str, field: str, opcode: Opcode = Opcode.LOAD_WORD) -> list[tuple[int, ...]]:
        return [(opcode, _FIRST, _STRUCT, offsets[field]), store(name, _FIRST)]

    code = assemble(
        (Opcode.COPY, _CONTEXT, _FIRST),
        *follow(_CONTEXT, _TASK),
        *copy("pid", "task_struct.tgid", Opcode.LOAD_32),
        *follow(_CONTEXT, _MAPPING),
        *copy("start", "vm_area_struct.vm_start"),
        *follow(_STRUCT, offsets["vm_area_struct.vm_file"]),
        *follow(_STRUCT, offsets["file.f_inode"]),
        store("address", _STRUCT),
        *copy("number", "inode.i_ino"),
        *copy("generation", "inode.i_generation", Opcode.LOAD_32),
        *follow(_STRUCT, offsets["inode.i_sb"]),
        *copy("device", "super_block.s_dev", Opcode.LOAD_32),
        # The file to write to is the first field of struct bpf_iter_meta.
        (Opcode.LOAD_WORD, _FIRST, _CONTEXT, _META),
        (Opcode.LOAD_WORD, _FIRST, _FIRST, 0),
        (Opcode.COPY, _SECOND, _FRAME),
        (Opcode.ADD, _SECOND, 0, 0, -_RECORD.size),
        (Opcode.MOVE, _THIRD, 0, 0, _RECORD.size),
        (Opcode.CALL, 0, 0, 0, Helper.SEQ_WRITE),
        "end",
        (Opcode.MOVE, _RESULT),
        (Opcode.EXIT,),
    )
    further = {"expected_attach_type": bpf.TRACE_ITER, "attach_btf_id": iterator_id}
    return bpf.load_program(bpf.PROG_TRACING, code, "pb_inodes", b"GPL", **further)


def of_process(program: Handle, pid: int) -> list[MappedInode]:
    """The files that a process maps. There are none if it has ended."""
    try:
        return list(map(MappedInode._make, _RECORD.iter_unpack(bpf.iterate(program, pid))))
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
    return [MappedInode._make(each) for each in _RECORD.iter_unpack(bpf.iterate(program)) if each[0] == pid]


@contextlib.contextmanager
def _mapped(file: Handle) -> Iterator[int]:
    """The address of a mapping that nothing can read. A shared one gets no breakpoint, but FUSE may refuse that."""
    for sharing in (mmap.MAP_SHARED, mmap.MAP_PRIVATE):
        if (start := _libc.mmap(0, mmap.PAGESIZE, _PROT_NONE, sharing, file.fd, 0)) != _MAP_FAILED:
            break
    else:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield start
    finally:
        _libc.munmap(start, mmap.PAGESIZE)


def of_file(program: Handle, file: Handle) -> MappedInode | None:
    """The inode that a process would get if it mapped an open file now."""
    with _mapped(file) as start:
        return next((each for each in of_process(program, os.getpid()) if each.start == start), None)
