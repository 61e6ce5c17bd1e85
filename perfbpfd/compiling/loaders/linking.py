"""Joining a generated program and its routines into one piece of code, and describing those to the kernel."""

from __future__ import annotations

import contextlib
import ctypes
import re
import struct
from collections.abc import Iterator, Mapping, Sequence

from perfbpfd.compiling.compiler.routines import FIRST_ROUTINE_CALL, Routine
from perfbpfd.kernel import bpf, btf_structs
from perfbpfd.kernel.instructions import INSTRUCTION_SIZE, Instruction, Opcode, instruction

# The source registers of a call of a function in the same program, and of a 64-bit load of such a function's address.
_CALL_OF_ROUTINE, _ADDRESS_OF_ROUTINE = 1, 4
_CALLS_AND_LOADS = re.compile(b"[%c%c]" % (Opcode.CALL, Opcode.LOAD_64))
# The kernel hands a routine that it repeats a number and then the pointer, which the routine expects first.
_TAKE_POINTER = instruction(Opcode.COPY, 1, 2)
_BTF_MAGIC, _BTF_VERSION, _FUNCTION_TYPE = 0xEB9F, 1, 3
_LONGEST_NAME = 64


def _calls_and_loads(code: bytes | bytearray) -> Iterator[tuple[int, Instruction]]:
    for found in _CALLS_AND_LOADS.finditer(bytes(code[::INSTRUCTION_SIZE])):
        yield found.start(), Instruction.from_buffer_copy(code, found.start() * INSTRUCTION_SIZE)


def _routine_named(step: Instruction) -> Routine | None:
    if step.code == Opcode.LOAD_64:
        return Routine(step.imm) if step.src_reg == _ADDRESS_OF_ROUTINE else None
    return Routine(step.imm - FIRST_ROUTINE_CALL) if step.imm >= FIRST_ROUTINE_CALL else None


def link(functions: Mapping[Routine | None, bytes]) -> bytes:
    """The code under None, followed by that of each routine that it reaches."""
    code, starts = bytearray(functions[None]), dict[Routine, int]()
    done = 0
    # Each round links the routines that the last one has added.
    while done < len(code):
        first, steps = done // INSTRUCTION_SIZE, list(_calls_and_loads(code[done:]))
        done = len(code)
        for index, step in steps:
            if (routine := _routine_named(step)) is None:
                continue
            if routine not in starts:
                starts[routine] = len(code) // INSTRUCTION_SIZE
                code += (_TAKE_POINTER if step.code == Opcode.LOAD_64 else b"") + functions[routine]
            step.imm = starts[routine] - (first + index + 1)
            step.src_reg = _CALL_OF_ROUTINE if step.code == Opcode.CALL else _ADDRESS_OF_ROUTINE
            offset = (first + index) * INSTRUCTION_SIZE
            code[offset : offset + INSTRUCTION_SIZE] = bytes(step)
    return bytes(code)


def routine_starts(code: bytes | bytearray) -> list[int]:
    """The first instruction of each routine in linked code."""
    kinds = ((Opcode.CALL, _CALL_OF_ROUTINE), (Opcode.LOAD_64, _ADDRESS_OF_ROUTINE))
    return sorted(
        {index + 1 + step.imm for index, step in _calls_and_loads(code) if (step.code, step.src_reg) in kinds}
    )


def _types(name: str) -> bytes:
    """BTF with the types `int`, `int (void)`, and a static function of that type, which has this name."""
    strings = b"\0int\0" + name.encode() + b"\0"
    integer = btf_structs.BtfType(1, btf_structs.KIND_INT << 24, 4)
    encoding = struct.pack("=I", btf_structs.INT_SIGNED | 32)
    prototype = btf_structs.BtfType(0, btf_structs.KIND_FUNC_PROTO << 24, 1)
    function = btf_structs.BtfType(strings.rindex(name.encode()), btf_structs.KIND_FUNC << 24, 2)
    types = bytes(integer) + encoding + bytes(prototype) + bytes(function)
    size = ctypes.sizeof(btf_structs.BtfHeader)
    header = btf_structs.BtfHeader(_BTF_MAGIC, _BTF_VERSION, 0, size, 0, len(types), len(types), len(strings))
    return bytes(header) + types + strings


@contextlib.contextmanager
def described(starts: Sequence[int], name: str) -> Iterator[dict[str, int]]:
    """The further fields with which to load code whose routines start here. The kernel needs a type for each."""
    if not starts:
        yield {}
        return
    record = struct.Struct("=II")
    functions = bpf.buffer(b"".join(record.pack(start, _FUNCTION_TYPE) for start in (0, *starts)))
    with bpf.load_btf(_types(name[:_LONGEST_NAME])) as types:
        yield {
            "prog_btf_fd": types.fd,
            "func_info_rec_size": record.size,
            "func_info": ctypes.addressof(functions),
            "func_info_cnt": 1 + len(starts),
        }
