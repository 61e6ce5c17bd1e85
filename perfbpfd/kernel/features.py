"""What the running kernel's BPF can do, found out by trying it."""

from __future__ import annotations

import contextlib
import errno
from typing import NamedTuple

from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import KERNEL_FUNCTION, Atomic, Opcode, instruction

# What a JIT's refusal and a missing trampoline come back as. It is the kernel's own errno, so libc has no name for it.
ENOTSUPP = 524

_RESULT_REGISTER, _FIRST_ARGUMENT, _SECOND_ARGUMENT, _FRAME_POINTER = 0, 1, 2, 10
# The source register of a 64-bit load that names one of the kernel's variables by its id in BTF.
_KERNEL_VARIABLE = 3


class DirectLoads(NamedTuple):
    """The ids in BTF of bpf_rdonly_cast, and of a struct that begins with a 64-bit number."""

    function: int
    struct: int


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


def allows_direct_loads(ids: DirectLoads) -> bool:
    """Whether a program may load through that cast, which takes a JIT. As below, other failures say nothing."""
    code = (
        instruction(Opcode.MOVE, _FIRST_ARGUMENT)
        + instruction(Opcode.MOVE, _SECOND_ARGUMENT, constant=ids.struct)
        + instruction(Opcode.CALL, source=KERNEL_FUNCTION, constant=ids.function)
        + instruction(Opcode.LOAD_WORD, _RESULT_REGISTER, _RESULT_REGISTER)
        + instruction(Opcode.EXIT)
    )
    try:
        bpf.load_program(bpf.PROG_RAW_TRACEPOINT, code, "pb_cast", b"GPL").close()
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.EACCES, ENOTSUPP)
    return True


def finds_variable(btf_id: int) -> bool:
    """Whether a program that asks for the address of one of the kernel's variables can be loaded just now."""
    code = (
        instruction(Opcode.LOAD_64, _FIRST_ARGUMENT, _KERNEL_VARIABLE, constant=btf_id)
        + instruction(0)
        + instruction(Opcode.MOVE, _RESULT_REGISTER)
        + instruction(Opcode.EXIT)
    )
    try:
        bpf.load_program(bpf.PROG_RAW_TRACEPOINT, code, "pb_variable", b"GPL").close()
    except OSError:
        return False
    return True


def allows_fexit(btf_id: int, module: str, must_attach: bool) -> bool:
    """Whether a program may be loaded for the return of a function and, with `must_attach`, also be attached.

    A failure that says nothing of the function, such as a lack of privilege, is left for the real program to meet.
    """
    code = instruction(Opcode.MOVE, _RESULT_REGISTER) + instruction(Opcode.EXIT)
    try:
        with contextlib.ExitStack() as stack:
            target = {"expected_attach_type": bpf.TRACE_FEXIT, "attach_btf_id": btf_id}
            target["attach_btf_obj_fd"] = stack.enter_context(bpf.module_btf(module)).fd if module else 0
            program = stack.enter_context(bpf.load_program(bpf.PROG_TRACING, code, "pb_fexit", b"GPL", **target))
            if must_attach:
                bpf.open_raw_tracepoint(program, None).close()
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.ENOENT, errno.EOPNOTSUPP, ENOTSUPP)
    return True
