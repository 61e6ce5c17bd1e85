"""BPF instructions, as the kernel loads them."""

from __future__ import annotations

import ctypes
import enum

from perfbpfd.kernel.structs import KernelStruct, s16, s32, u8


class Instruction(KernelStruct):
    """One instruction. A load of a 64-bit constant takes two, with the upper half in the second one's `imm`."""

    c_name = "struct bpf_insn"
    _fields_ = (
        ("code", u8),
        ("dst_reg", u8, 4),
        ("src_reg", u8, 4),
        ("off", s16),
        ("imm", s32),
    )


INSTRUCTION_SIZE = ctypes.sizeof(Instruction)
# What the source register of a 64-bit load says that its constant stands for: a map, or the address of its value.
MAP_BY_DESCRIPTOR, MAP_VALUE = 1, 2


class Opcode(enum.IntEnum):
    """The kinds of instruction that perfbpfd writes or looks for. A word has 64 bits."""

    JUMP = 0x05
    ADD = 0x07
    JUMP_IF_EQUAL = 0x15
    LOAD_64 = 0x18
    JUMP_UNLESS_EQUAL = 0x55
    LOAD_WORD = 0x79
    STORE_WORD = 0x7B
    SHIFT_RIGHT = 0x7F
    CALL = 0x85
    EXIT = 0x95
    # Of a constant, and of a register.
    MOVE = 0xB7
    COPY = 0xBF
    ATOMIC = 0xDB


def instruction(opcode: int, destination: int = 0, source: int = 0, offset: int = 0, constant: int = 0) -> bytes:
    return bytes(Instruction(code=opcode, dst_reg=destination, src_reg=source, off=offset, imm=constant))


def code_from_hex(text: str) -> bytes:
    """Instructions from their hexadecimal form. Raises ValueError unless they are whole."""
    code = bytes.fromhex(text)
    if len(code) % INSTRUCTION_SIZE:
        raise ValueError(f"{len(code)} bytes are not whole instructions")
    return code
