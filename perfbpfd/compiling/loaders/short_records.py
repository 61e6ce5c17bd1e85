"""The exact length of a record that a user's program sends through a perf event array.

The kernel pads such a record with up to 7 bytes of whatever its ring held, and tells only the padded length. So a call
of bpf_perf_event_output() that may send less than a whole record is led to a subprogram of ours, the *sender*. That
copies a short record to a spare buffer, and sends it behind a header with its length.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.instructions import (
    INSTRUCTION_SIZE,
    MAP_BY_DESCRIPTOR,
    Atomic,
    Instruction,
    Opcode,
    assemble,
    instruction,
)
from perfbpfd.kernel.syscalls import Handle

if TYPE_CHECKING:
    from perfbpfd.compiling.loaders.bytecode import Bytecode

AnyBytecode = TypeVar("AnyBytecode", bound="Bytecode")

# The sender's name in an object's BTF.
SENDER_NAME = "perfbpfd_send_record"
# A sample's own size has 16 bits.
_LONGEST_RECORD = 1 << 16
# A record's length, and a number that tells the header from the start of a whole record.
_HEADER, _MARK = struct.Struct("=II"), 0x5EC0F1B7
# A CPU has one buffer of its own. If a preempted run of the program holds that, it tries so many of those that follow.
_ATTEMPTS = 32
_LOOKUP, _CPU_NUMBER, _PERF_EVENT_OUTPUT, _READ_KERNEL = 1, 8, 25, 113
_SUBPROGRAM = 1
_MAP_ARGUMENT, _SIZE_ARGUMENT = 2, 5


def without_padding(payload: bytes) -> bytes:
    """The record in a sample's payload. One that has no header is whole, so its padding lies behind its fields."""
    if len(payload) >= _HEADER.size:
        length, mark = _HEADER.unpack_from(payload)
        if mark == _MARK and 0 <= len(payload) - _HEADER.size - length < 8:
            return payload[_HEADER.size : _HEADER.size + length]
    return payload


class Sender:
    """The subprogram for one probe, whose whole records have at most `size` bytes."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A buffer has a word that says whether it is taken, then the header, and then the record.
        self.buffers = bpf.MapSpec("pb_short", bpf.MAP_ARRAY, 4, 16 + size, max(cpus.possible()) + _ATTEMPTS)
        self._buffers_id = 0

    def open_buffers(self) -> Handle:
        """The map of buffers, which lasts for as long as one of the probe's programs is loaded."""
        with contextlib.suppress(FileNotFoundError):
            return bpf.by_id("map", self._buffers_id)
        made = bpf.Map.create(self.buffers, cpus=1)
        self._buffers_id = made.id
        return made.handle

    def code(self, buffers: Handle) -> bytes:
        """It takes the helper's arguments: the context, the output, the flags, the record and its size."""
        op, record, size, index, attempts, stack = Opcode, 6, 7, 8, 9, 10
        buffer, result = attempts, index
        save = [(op.STORE_WORD, stack, argument, -8 * argument) for argument in (1, 2, 3)]
        restore = [(op.LOAD_WORD, argument, stack, -8 * argument) for argument in (1, 2, 3)]
        send = (op.CALL, 0, 0, 0, _PERF_EVENT_OUTPUT)
        # fmt: off
        return assemble(
            (op.JUMP_IF_AT_LEAST, 5, 0, "send", self._size),
            *save, (op.COPY, record, 4), (op.COPY, size, 5),
            (op.CALL, 0, 0, 0, _CPU_NUMBER), (op.COPY, index, 0), (op.MOVE, attempts, 0, 0, _ATTEMPTS),
            "take a buffer",
            (op.STORE_WORD, stack, index, -32), (op.COPY, 2, stack), (op.ADD, 2, 0, 0, -32),
            (op.LOAD_64, 1, MAP_BY_DESCRIPTOR, 0, buffers.fd), (0,), (op.CALL, 0, 0, 0, _LOOKUP),
            (op.JUMP_IF_EQUAL, 0, 0, "none is free", 0),
            (op.MOVE, 1, 0, 0, 1), (op.ATOMIC, 0, 1, 0, Atomic.EXCHANGE), (op.JUMP_IF_EQUAL, 1, 0, "copy", 0),
            (op.ADD, index, 0, 0, 1), (op.ADD, attempts, 0, 0, -1),
            (op.JUMP_UNLESS_EQUAL, attempts, 0, "take a buffer", 0),
            # The record is still counted: it goes as a header alone, so that all its fields are null.
            "none is free",
            (op.STORE_CONSTANT_32, stack, 0, -32, 0), (op.STORE_CONSTANT_32, stack, 0, -28, _MARK),
            *restore, (op.COPY_32, 3, 3), (op.COPY, 4, stack), (op.ADD, 4, 0, 0, -32), (op.MOVE, 5, 0, 0, _HEADER.size),
            "send",
            send, (op.EXIT,),
            "copy",
            (op.COPY, buffer, 0), (op.COPY, 1, 0), (op.ADD, 1, 0, 0, 16), (op.COPY, 2, size), (op.COPY, 3, record),
            (op.CALL, 0, 0, 0, _READ_KERNEL), *restore,
            # The upper half of the flags asks the kernel to append so many bytes of a packet.
            (op.COPY, 0, 3), (op.SHIFT_RIGHT_BY_CONSTANT, 0, 0, 0, 32), (op.ADD_REGISTER, 0, size),
            (op.STORE_WORD, buffer, 0, 8), (op.STORE_CONSTANT_32, buffer, 0, 12, _MARK),
            (op.COPY, 4, buffer), (op.ADD, 4, 0, 0, 8), (op.COPY, 5, size), (op.ADD, 5, 0, 0, _HEADER.size),
            send, (op.COPY, result, 0),
            (op.MOVE, 1, 0, 0, 0), (op.ATOMIC, buffer, 1, 0, Atomic.EXCHANGE), (op.COPY, 0, result), (op.EXIT,),
        )
        # fmt: on


def _calls_that_may_be_short(code: bytes, sizes: Mapping[int, int]) -> Iterator[int]:
    """The places of the calls of the helper, but for those that plainly send a whole record or one that is not read."""
    instructions = (Instruction * (len(code) // INSTRUCTION_SIZE)).from_buffer_copy(code)
    targets = {index + 1 + each.off for index, each in enumerate(instructions) if each.is_jump}
    # The maps and the constants that registers have been given since the last place where two paths meet.
    known: dict[int, int] = {}
    for index, each in enumerate(instructions):
        if index in targets:
            known.clear()
        if each.code == Opcode.CALL:
            if (each.src_reg, each.imm) == (0, _PERF_EVENT_OUTPUT):
                whole = sizes.get(known[_MAP_ARGUMENT], 0) if _MAP_ARGUMENT in known else max(sizes.values())
                if known.get(_SIZE_ARGUMENT, 0) < whole:
                    yield index
            known.clear()
        elif each.code in (Opcode.MOVE, Opcode.MOVE_32) or (each.code == Opcode.LOAD_64 and each.src_reg):
            known[each.dst_reg] = each.imm
        else:
            known.pop(each.dst_reg, None)
            known.pop(each.src_reg, None)


def with_sender(
    programs: Mapping[str, AnyBytecode], maps: Mapping[int, bpf.MapSpec], record_sizes: Mapping[int, int]
) -> tuple[dict[str, AnyBytecode], dict[int, bpf.MapSpec]]:
    """A probe's programs with the sender where they need it, and its maps with the sender's memory.

    `record_sizes` has the size of a whole record for each perf event array that is read, by its placeholder.
    """
    programs, maps = dict(programs), dict(maps)
    sizes = {output: min(size, _LONGEST_RECORD) for output, size in record_sizes.items()}
    if not sizes:
        return programs, maps
    sender = Sender(max(sizes.values()))
    for name, program in programs.items():
        code, end = bytearray(program.code), len(program.code) // INSTRUCTION_SIZE
        for index in _calls_that_may_be_short(program.code, sizes):
            call = instruction(Opcode.CALL, source=_SUBPROGRAM, constant=end - index - 1)
            code[index * INSTRUCTION_SIZE : (index + 1) * INSTRUCTION_SIZE] = call
        if code != program.code:
            programs[name] = replace(program, code=bytes(code), sender=sender)
            maps[min(sizes)] = replace(maps[min(sizes)], companion=sender.buffers)
    return programs, maps
