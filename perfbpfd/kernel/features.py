"""What the running kernel's BPF can do, found out by trying it."""

from __future__ import annotations

import errno

from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import Atomic, Opcode, instruction

# What a JIT's refusal and a missing trampoline come back as. It is the kernel's own errno, so libc has no name for it.
ENOTSUPP = 524

_RESULT_REGISTER, _FRAME_POINTER = 0, 10


def has_atomics() -> bool:
    """Whether programs may use compare-and-swap, which is the newest feature that every probe needs.

    Raises OSError if the kernel loads no program for this process just now.
    """
    code = (
        instruction(Opcode.MOVE, _RESULT_REGISTER)
        + instruction(Opcode.STORE_WORD, _FRAME_POINTER, _RESULT_REGISTER, offset=-8)
        + instruction(Opcode.ATOMIC, _FRAME_POINTER, _RESULT_REGISTER, offset=-8, constant=Atomic.COMPARE_AND_SWAP)
        + instruction(Opcode.EXIT)
    )
    try:
        bpf.load_program(bpf.PROG_SOCKET_FILTER, code, "pb_atomics").close()
    except OSError as error:
        if error.errno in (errno.EINVAL, ENOTSUPP):
            return False
        raise
    return True
