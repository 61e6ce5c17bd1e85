"""BPF instructions, as the kernel loads them."""

from __future__ import annotations

import ctypes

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


def code_from_hex(text: str) -> bytes:
    """Instructions from their hexadecimal form. Raises ValueError unless they are whole."""
    code = bytes.fromhex(text)
    if len(code) % INSTRUCTION_SIZE:
        raise ValueError(f"{len(code)} bytes are not whole instructions")
    return code
