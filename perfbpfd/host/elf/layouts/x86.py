"""The length of each x86-64 instruction, and what it does to the frame.

An opcode is written with its table in the second byte: 0x1xx follows 0F, 0x2xx follows 0F 38, and 0x3xx follows 0F 3A.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from perfbpfd.host.elf.layouts.steps import Effect, Effects, Flow, Step


def _opcodes(text: str) -> frozenset[int]:
    """The numbers in a text such as "63 80-8f"."""
    spans = (each.split("-") for each in text.split())
    return frozenset(number for span in spans for number in range(int(span[0], 16), int(span[-1], 16) + 1))


_LONGEST, _WORD = 15, 8
_SP, _FP = 4, 5
_PREFIXES = _opcodes("26 2e 36 3e 40-4f 64-67 f0 f2 f3")
_OPERAND_SIZE, _ADDRESS_SIZE, _REPEAT = 0x66, 0x67, 0xF3
_REX, _REX_W, _REX_R, _REX_X, _REX_B = 0x40, 8, 4, 2, 1
# The length of each prefix of vector instructions: two forms of VEX, and EVEX.
_VECTOR_PREFIXES = {0xC5: 2, 0xC4: 3, 0x62: 4}
_INVALID = _opcodes("06 07 0e 16 17 1e 1f 27 2f 37 3f 60 61 82 9a c8 ca cb ce cf d4-d6 ea 104 10a 10c 10f 124-127")
_WITH_MODRM = _opcodes(
    "00-03 08-0b 10-13 18-1b 20-23 28-2b 30-33 38-3b 63 69 6b 80-8f c0 c1 c6 c7 d0-d3 d8-df f6 f7 fe ff "
    "100-103 10d 110-12f 140-176 178-17f 190-19f 1a3-1a7 1ab-1c7 1d0-3ff"
)
_WITH_BYTE = _opcodes(
    "04 0c 14 1c 24 2c 34 3c 6a 6b 70-80 83 a8 b0-b7 c0 c1 c6 cd e0-e7 eb 170-173 1a4 1ac 1ba 1c2 1c4-1c6 300-3ff"
)
# Their constant has four bytes, or two after the prefix for the operand's size.
_WITH_LONG = _opcodes("05 0d 15 1d 25 2d 35 3d 68 69 81 a9 b8-bf c7")
_LONG_BRANCHES, _WITH_ADDRESS = _opcodes("e8 e9 180-18f"), _opcodes("a0-a3")
_FLOWS = {
    **dict.fromkeys(_opcodes("70-7f e0-e3 180-18f"), Flow.BRANCH),
    **dict.fromkeys(_opcodes("e9 eb"), Flow.JUMP),
    **dict.fromkeys(_opcodes("c2 c3"), Flow.RETURN),
    **dict.fromkeys(_opcodes("cc f4 10b 1b9 1ff"), Flow.TRAP),
    0xE8: Flow.CALL,
    0x11F: Flow.PADDING,
}
_PUSHES, _POPS = _opcodes("50-57 68 6a 9c 1a0 1a8"), _opcodes("58-5f 8f 9d 1a1 1a9")
# Those that write a general register, by the field that names it.
_WRITE_REG = _opcodes(
    "02 03 0a 0b 12 13 1a 1b 22 23 2a 2b 32 33 63 69 6b 86 87 8a 8b 8d "
    "102 103 12c 12d 140-150 1af 1b6-1b8 1bc-1c1 1c5 1d7 2f0 2f1 2f6"
)
_WRITE_RM = _opcodes(
    "00 01 08 09 10 11 18 19 20 21 28 29 30 31 86-89 8c 8f c0 c1 c6 c7 d0-d3 fe "
    "17e 190-19f 1a4 1a5 1ab-1ad 1b0 1b1 1b3 1bb 1c0 1c1 1c7 314-317"
)
_WRITE_NAMED_IN_OPCODE = _opcodes("58-5f 90-97 b0-bf 1c8-1cf")
_VECTOR_WRITE_REG = _opcodes("12c 12d 150 178 179 193 1c5 1d7 2f2 2f5-2f7 3f0")
_VECTOR_WRITE_RM, _VECTOR_WRITE_THIRD = _opcodes("17e 314-317"), _opcodes("2f3 2f6")
# Opcodes whose field `reg` picks the operation, with the operations that write their operand.
_WRITING_OPERATIONS = {
    **dict.fromkeys((0x80, 0x81, 0x83), range(7)),
    **dict.fromkeys((0xF6, 0xF7), range(2, 4)),
    0xFF: range(2),
    0x1BA: range(5, 8),
}
# Without a REX prefix, their registers 4 and 5 are ah and ch.
_ON_BYTES = _opcodes("00 02 08 0a 10 12 18 1a 20 22 28 2a 30 32 80 86 88 8a b0-b7 c0 c6 d0 d2 f6 fe 190-19f 1b0 1c0")
_ADD, _SUBTRACT = 0, 5
_INDIRECT_CALL, _INDIRECT_JUMP, _PUSH = 2, 4, 6
# A call, or the loading of an address relative to the instruction. Each ends in a distance of four bytes.
_REFERENCE = re.compile(rb"(?:\xe8|[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d])(?=(...[\x00\xff]))", re.DOTALL)
# A return, a trap, padding, a jump or a call.
_END_OF_FUNCTION = re.compile(rb"([\xc3\xcc\xf4\x90\x00]|\x0f\x0b|[\xeb\xff].|([\xe8\xe9]|\xff.).{4})\Z", re.DOTALL)
_LONGEST_END = 6
_LONG_BRANCH = re.compile(rb"\x0f[\x80-\x8f](?=(...[\x00\xff]))", re.DOTALL)
_CALL, _CALL_SIZE = 0xE8, 5


class _Operands(NamedTuple):
    """What a ModRM byte and the bytes after it say."""

    size: int = 0
    reg: int = 0
    # The other operand is a register, or else memory. For the sum of one register and a number, it has a `base`.
    rm: int | None = None
    base: int | None = None
    displacement: int = 0


class _Instruction(NamedTuple):
    size: int
    prefixes: bytes
    rex: int
    opcode: int
    operands: _Operands
    constant: int
    # The further register that the prefix of a vector instruction names. None for any other instruction.
    third: int | None

    @property
    def operation(self) -> int:
        return self.operands.reg & 7

    @property
    def named_in_opcode(self) -> int:
        return self.opcode & 7 | (8 if self.rex & _REX_B else 0)


def _number(code: bytes, at: int, size: int) -> int:
    return int.from_bytes(code[at : at + size], "little", signed=True)


def _operands(code: bytes, at: int, rex: int) -> _Operands:
    mode, reg, low = code[at] >> 6, code[at] >> 3 & 7 | (8 if rex & _REX_R else 0), code[at] & 7
    high = 8 if rex & _REX_B else 0
    if mode == 3:
        return _Operands(1, reg, rm=high | low)
    size, has_index = 1, False
    if low == _SP:
        scaled = code[at + 1]
        size, low, has_index = 2, scaled & 7, scaled >> 3 & 7 != _SP or bool(rex & _REX_X)
    if mode == 0 and low == _FP:
        return _Operands(size + 4, reg)
    width = (0, 1, 4)[mode]
    return _Operands(size + width, reg, None, None if has_index else high | low, _number(code, at + size, width))


def _constant_size(opcode: int, operation: int, prefixes: bytes, rex: int) -> int:
    is_test = operation < 2
    if opcode in _WITH_BYTE or (opcode == 0xF6 and is_test):
        return 1
    if opcode in _LONG_BRANCHES:
        return 4
    if opcode in _WITH_LONG or (opcode == 0xF7 and is_test):
        if rex & _REX_W:
            return 8 if 0xB8 <= opcode <= 0xBF else 4
        return 2 if _OPERAND_SIZE in prefixes else 4
    if opcode in _WITH_ADDRESS:
        return 4 if _ADDRESS_SIZE in prefixes else 8
    return 2 if opcode == 0xC2 else 0


def _parse(code: bytes) -> _Instruction | None:
    """Raises IndexError if the code ends too soon."""
    at, third = 0, None
    while code[at] in _PREFIXES:
        at += 1
    prefixes, opcode = code[:at], code[at]
    rex = prefixes[-1] if prefixes and prefixes[-1] & 0xF0 == _REX else 0
    if length := _VECTOR_PREFIXES.get(opcode):
        is_short = length == 2
        table = 1 if is_short else code[at + 1] & (7 if length == 4 else 31)
        if not 1 <= table <= 3:
            return None
        # These fields are stored inverted.
        rex = _REX | ~code[at + 1] >> 5 & (_REX_R if is_short else _REX_R | _REX_X | _REX_B)
        last = code[at + (1 if is_short else 2)]
        third, prefixes = ~last >> 3 & 15, bytes([_REPEAT]) if last & 3 == 2 else b""
        at += length
        opcode = table << 8 | code[at]
    elif opcode == 0x0F:
        table = {0x38: 2, 0x3A: 3}.get(code[at + 1], 1)
        at += min(table, 2)
        opcode = table << 8 | code[at]
    operands = _operands(code, at + 1, rex) if opcode in _WITH_MODRM else _Operands()
    at += 1 + operands.size
    width = _constant_size(opcode, operands.reg & 7, prefixes, rex)
    is_xop = opcode == 0x8F and operands.reg & 7
    if opcode in _INVALID or is_xop or at + width > len(code):
        return None
    return _Instruction(at + width, prefixes, rex, opcode, operands, _number(code, at, width), third)


def _written(each: _Instruction) -> Iterator[int | None]:
    """The general registers that an instruction names and changes."""
    opcode, operands, is_vector = each.opcode, each.operands, each.third is not None
    is_between_vectors = opcode == 0x17E and _REPEAT in each.prefixes
    if is_between_vectors or (opcode in _ON_BYTES and not each.rex):
        return
    if opcode in (_VECTOR_WRITE_REG if is_vector else _WRITE_REG):
        yield operands.reg
    if opcode in (_VECTOR_WRITE_RM if is_vector else _WRITE_RM):
        yield operands.rm
    if each.operation in _WRITING_OPERATIONS.get(opcode, ()):
        yield operands.rm
    if opcode in _WRITE_NAMED_IN_OPCODE:
        yield each.named_in_opcode
    if opcode in _VECTOR_WRITE_THIRD:
        yield each.third


def _sum(each: _Instruction) -> tuple[int | None, int | None, int] | None:
    """For an instruction that sets a whole register to another plus a number: those three."""
    opcode, (_, reg, rm, base, displacement) = each.opcode, each.operands
    if not each.rex & _REX_W or _ADDRESS_SIZE in each.prefixes:
        return None
    if opcode in (0x81, 0x83) and each.operation in (_ADD, _SUBTRACT):
        return rm, rm, each.constant if each.operation == _ADD else -each.constant
    return {0x89: (rm, reg, 0), 0x8B: (reg, rm, 0), 0x8D: (reg, base, displacement)}.get(opcode)


_SUMS: dict[tuple[int | None, int | None], Effect] = {
    (_SP, _SP): Effect.MOVE_SP,
    (_SP, _FP): Effect.SP_FROM_FP,
    (_FP, _SP): Effect.FP_FROM_SP,
}
_CHANGES: dict[int | None, Effect] = {_SP: Effect.CHANGE_SP, _FP: Effect.CHANGE_FP}
_POP_FP: Effects = ((Effect.LOAD_FP, 0), (Effect.MOVE_SP, _WORD))


def _effects(each: _Instruction) -> Effects:
    opcode, operands = each.opcode, each.operands
    if (found := _sum(each)) and found[:2] in _SUMS:
        return ((_SUMS[found[:2]], found[2]),)
    if opcode == 0xC9:  # leave
        return (Effect.SP_FROM_FP, 0), *_POP_FP
    if opcode in (0x31, 0x33) and operands.reg == operands.rm == _FP:
        return ((Effect.CLEAR_FP, 0),)
    if opcode in (0x89, 0x8B) and each.rex & _REX_W and (operands.reg, operands.base) == (_FP, _SP):
        return ((Effect.SAVE_FP if opcode == 0x89 else Effect.LOAD_FP, operands.displacement),)
    changes = tuple((_CHANGES[register], 0) for register in _written(each) if register in _CHANGES)
    is_push = opcode in _PUSHES or (opcode == 0xFF and each.operation == _PUSH)
    if not is_push and opcode not in _POPS:
        return changes
    if _OPERAND_SIZE in each.prefixes:
        return (Effect.CHANGE_SP, 0), *changes
    if opcode in (0x55, 0x5D) and each.named_in_opcode == _FP:
        return ((Effect.MOVE_SP, -_WORD), (Effect.SAVE_FP, 0)) if is_push else _POP_FP
    return (Effect.MOVE_SP, -_WORD if is_push else _WORD), *changes


def _flow(each: _Instruction) -> Flow:
    if each.opcode == 0xFF:
        return {_INDIRECT_CALL: Flow.CALL, _INDIRECT_JUMP: Flow.JUMP}.get(each.operation, Flow.PLAIN)
    if each.opcode == 0x90 and not each.rex and _REPEAT not in each.prefixes:
        return Flow.PADDING
    return _FLOWS.get(each.opcode, Flow.PLAIN)


def decode(code: bytes, at: int) -> Step | None:
    """The instruction at a position, or None if there is none that programs use."""
    try:
        each = _parse(code[at : at + _LONGEST])
    except IndexError:
        return None
    if each is None:
        return None
    flow = _flow(each)
    is_direct = flow in (Flow.CALL, Flow.JUMP, Flow.BRANCH) and each.opcode != 0xFF
    return Step(each.size, flow, each.size + each.constant if is_direct else None, _effects(each))


def references(code: bytes) -> Iterator[int]:
    """The positions that all which looks like a call, or like the taking of an address, leads to.

    Bytes can look so by chance. So a position counts only after what looks like the end of another function.
    """
    for target in {found.end() + 4 + _number(found[1], 0, 4) for found in _REFERENCE.finditer(code)}:
        if not 0 < target < len(code) or _END_OF_FUNCTION.search(code, max(target - _LONGEST_END, 0), target):
            yield target


def branches_past_calls(code: bytes) -> Iterator[tuple[int, int]]:
    """The position and the target of all that looks like a long branch to the instruction after a call."""
    for found in _LONG_BRANCH.finditer(code):
        target = found.end() + 4 + _number(found[1], 0, 4)
        if _CALL_SIZE <= target < len(code) and code[target - _CALL_SIZE] == _CALL:
            yield found.start(), target
