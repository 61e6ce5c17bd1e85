"""Small programs that read and change a map for the daemon.

While a process is inside a system call on a map's entries, the kernel skips all kprobe, tracepoint and sampling
programs on its CPU, and need not count that. It does not while one of these programs runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import errno
import os
import struct
import threading
from collections.abc import Iterator

from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import MAP_BY_DESCRIPTOR, MAP_VALUE, Helper, Opcode, assemble

# The function that stands for the iterator in BTF.
ITERATOR = "bpf_iter_bpf_map_elem"
# An iterator's buffer has eight pages, and each entry must fit it.
LARGEST_ENTRY = 8 * 4096 - 1
_BATCH_BYTES = 1 << 18
_RESULT, _FIRST, _SECOND, _THIRD, _FOURTH, _KEPT, _ALSO_KEPT = 0, 1, 2, 3, 4, 6, 7
# struct bpf_iter__bpf_map_elem
_META, _KEY, _VALUE = 0, 16, 24


class _Command(enum.IntEnum):
    LOOKUP = 0
    UPDATE = 1
    DELETE = 2


def _editing_code(spec: bpf.MapSpec, map_fd: int, entry_fd: int) -> bytes:
    """Carries out its argument's command on the key and the value in the map `entry_fd`. It returns 0 or -errno."""
    op = Opcode
    # fmt: off
    return assemble(
        (op.LOAD_WORD, _KEPT, _FIRST, 0),
        (op.LOAD_64, _FIRST, MAP_BY_DESCRIPTOR, 0, map_fd), (0,),
        (op.LOAD_64, _SECOND, MAP_VALUE, 0, entry_fd), (0,),
        (op.COPY, _ALSO_KEPT, _SECOND), (op.ADD, _ALSO_KEPT, 0, 0, spec.key_size),
        (op.JUMP_IF_EQUAL, _KEPT, 0, "update", _Command.UPDATE),
        (op.JUMP_IF_EQUAL, _KEPT, 0, "delete", _Command.DELETE),
        (op.CALL, 0, 0, 0, Helper.MAP_LOOKUP), (op.JUMP_UNLESS_EQUAL, _RESULT, 0, "found", 0),
        (op.MOVE, _RESULT, 0, 0, -errno.ENOENT), (op.EXIT,),
        "found",
        (op.COPY, _FIRST, _ALSO_KEPT), (op.MOVE, _SECOND, 0, 0, spec.value_size), (op.COPY, _THIRD, _RESULT),
        (op.CALL, 0, 0, 0, Helper.READ_KERNEL), (op.EXIT,),
        "update",
        (op.COPY, _THIRD, _ALSO_KEPT), (op.MOVE, _FOURTH), (op.CALL, 0, 0, 0, Helper.MAP_UPDATE), (op.EXIT,),
        "delete",
        (op.CALL, 0, 0, 0, Helper.MAP_DELETE), (op.EXIT,),
    )
    # fmt: on


class Editor:
    """Looks up, updates and deletes single keys of a hash map, as `bpf.Map` does."""

    def __init__(self, table: bpf.Map) -> None:
        spec = self._spec = table.spec
        self._lock = threading.Lock()
        entry_spec = bpf.MapSpec("pb_entry", bpf.MAP_ARRAY, 4, spec.key_size + spec.value_size, 1, bpf.F_MMAPABLE)
        entry = bpf.Map.create(entry_spec, cpus=1)
        with entry.handle, contextlib.ExitStack() as undo:
            self._entry = undo.enter_context(entry.mmap())
            code = _editing_code(spec, table.handle.fd, entry.handle.fd)
            self._program = undo.enter_context(bpf.load_program(bpf.PROG_RAW_TRACEPOINT, code, "pb_editor"))
            self.close = undo.pop_all().close

    def _run(self, command: _Command, entry: bytes) -> bytes | None:
        """The value afterwards, or None if the map has no such key. Raises OSError."""
        with self._lock:
            self._entry[: len(entry)] = entry
            error = -ctypes.c_int32(bpf.run_once(self._program, struct.pack("=Q", command))).value
            if error not in (0, errno.ENOENT):
                raise OSError(error, os.strerror(error))
            return None if error else self._entry[self._spec.key_size :]

    def lookup(self, key: bytes) -> bytes | None:
        return self._run(_Command.LOOKUP, key)

    def update(self, key: bytes, value: bytes) -> None:
        self._run(_Command.UPDATE, key + value)

    def delete(self, key: bytes) -> bool:
        return self._run(_Command.DELETE, key) is not None


def _walking_code(key_size: int, value_size: int) -> bytes:
    """Writes out each entry's key, unless `key_size` is 0, and then its value."""

    def write(offset: int, size: int) -> list[tuple[object, ...]]:
        return [
            (Opcode.LOAD_WORD, _SECOND, _KEPT, offset),
            (Opcode.JUMP_IF_EQUAL, _SECOND, 0, "end"),
            # The file to write to is the first field of struct bpf_iter_meta.
            (Opcode.LOAD_WORD, _FIRST, _KEPT, _META),
            (Opcode.LOAD_WORD, _FIRST, _FIRST, 0),
            (Opcode.MOVE, _THIRD, 0, 0, size),
            (Opcode.CALL, 0, 0, 0, Helper.SEQ_WRITE),
        ]

    steps = (*(write(_KEY, key_size) if key_size else ()), *write(_VALUE, value_size))
    return assemble((Opcode.COPY, _KEPT, _FIRST), *steps, "end", (Opcode.MOVE, _RESULT), (Opcode.EXIT,))


class Walker:
    """Reads all entries of a hash map or an array. A key may be missed if one beside it is deleted meanwhile."""

    def __init__(self, table: bpf.Map, iterator_id: int) -> None:
        # An array's keys are the positions of its values.
        self._key_size = 0 if table.spec.type in bpf.ARRAYS else table.spec.key_size
        self._value_size = table.value_size
        code = _walking_code(self._key_size, self._value_size)
        target = {"expected_attach_type": bpf.TRACE_ITER, "attach_btf_id": iterator_id}
        with bpf.load_program(bpf.PROG_TRACING, code, "pb_walker", b"GPL", **target) as program:
            self._link = bpf.link_iterator(program, table.handle)
        self.close = self._link.close

    def items(self, skip_unused: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """`skip_unused` leaves out the entries of an array that are all zeros, at next to no cost for each."""
        size = self._key_size + self._value_size
        per_batch = _BATCH_BYTES // size
        with bpf.open_iterator(self._link) as output:
            for number, batch in enumerate(iter(lambda: output.read(per_batch * size), b"")):
                if self._key_size:
                    yield from struct.iter_unpack(f"{self._key_size}s{self._value_size}s", batch)
                    continue
                for position in bpf.nonzero_values(batch, size) if skip_unused else range(len(batch) // size):
                    key = struct.pack("=I", number * per_batch + position)
                    yield key, batch[position * size : (position + 1) * size]
