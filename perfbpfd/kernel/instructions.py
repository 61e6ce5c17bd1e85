"""BPF instructions, as the kernel loads them."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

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

    @property
    def is_jump(self) -> bool:
        """Whether its class, which the opcode's lowest bits give, is BPF_JMP or BPF_JMP32, and it is no call."""
        return self.code & 7 in (5, 6) and self.code != Opcode.CALL


INSTRUCTION_SIZE = ctypes.sizeof(Instruction)
# What the source register of a 64-bit load says that its constant stands for: a map, or the address of its value.
MAP_BY_DESCRIPTOR, MAP_VALUE = 1, 2
# The source register of a call that names one of the kernel's functions by its id in BTF.
KERNEL_FUNCTION = 2


class Opcode(enum.IntEnum):
    """The kinds of instruction that perfbpfd writes or looks for. A word has 64 bits."""

    JUMP = 0x05
    ADD = 0x07
    ADD_REGISTER = 0x0F
    JUMP_IF_EQUAL = 0x15
    LOAD_64 = 0x18
    # These two compare registers.
    JUMP_IF_SAME, JUMP_IF_GREATER = 0x1D, 0x2D
    JUMP_IF_AT_LEAST = 0x35
    JUMP_UNLESS_EQUAL = 0x55
    AND = 0x57
    LOAD_32 = 0x61
    STORE_CONSTANT_32 = 0x62
    LOAD_16 = 0x69
    SHIFT_RIGHT_BY_CONSTANT = 0x77
    LOAD_WORD = 0x79
    STORE_WORD = 0x7B
    SHIFT_RIGHT = 0x7F
    CALL = 0x85
    EXIT = 0x95
    # Of a constant, and of a register.
    MOVE, MOVE_32 = 0xB7, 0xB4
    COPY, COPY_32 = 0xBF, 0xBC
    ATOMIC = 0xDB


class Atomic(enum.IntEnum):
    """What an instruction of the kind ATOMIC does. It is the instruction's constant."""

    EXCHANGE = 0xE1
    COMPARE_AND_SWAP = 0xF1


class Helper(enum.IntEnum):
    """The kernel's functions that perfbpfd's hand-written code calls, by their numbers in enum bpf_func_id."""

    MAP_LOOKUP = 1
    MAP_UPDATE = 2
    MAP_DELETE = 3
    TIME = 5
    TAIL_CALL = 12
    PID_AND_TID = 14
    READ_KERNEL = 113
    SEQ_WRITE = 127
    TYPED_TASK = 158
    USER_REGISTERS = 175


def instruction(opcode: int, destination: int = 0, source: int = 0, offset: int = 0, constant: int = 0) -> bytes:
    return bytes(Instruction(code=opcode, dst_reg=destination, src_reg=source, off=offset, imm=constant))


def assemble(*lines: tuple[Any, ...] | str) -> bytes:
    """Code from the arguments of each `instruction`. A text is a label, which a jump can have as its offset."""
    steps = [line for line in lines if not isinstance(line, str)]
    labels = [line for line in lines if isinstance(line, str)]
    places = {label: lines.index(label) - earlier for earlier, label in enumerate(labels)}
    return b"".join(
        instruction(*(places[each] - index - 1 if each in places else each for each in step))
        for index, step in enumerate(steps)
    )


def code_from_hex(text: str) -> bytes:
    """Instructions from their hexadecimal form. Raises ValueError unless they are whole."""
    code = bytes.fromhex(text)
    if len(code) % INSTRUCTION_SIZE:
        raise ValueError(f"{len(code)} bytes are not whole instructions")
    return code
