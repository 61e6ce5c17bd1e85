"""Reading the kernel's memory from the daemon, through small BPF programs that it runs by hand."""

from __future__ import annotations

import struct

from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import MAP_BY_DESCRIPTOR, Helper, Opcode, instruction
from perfbpfd.kernel.syscalls import Handle

_GET_CURRENT_TASK, _PROBE_READ_KERNEL, _MAP_LOOKUP_PERCPU_ELEM = 35, 113, 195
# The registers, by their roles. A program's context is its argument, followed by how far to shift its result.
_RESULT, _FIRST, _SECOND, _THIRD, _CONTEXT, _FRAME = 0, 1, 2, 3, 6, 10
_WORD_READ, _SPARE_WORD = -8, -16


def _point_to_stack(register: int, offset: int) -> bytes:
    return instruction(Opcode.COPY, register, _FRAME) + instruction(Opcode.ADD, register, constant=offset)


def _read_result_of(helper: int) -> bytes:
    """Call a helper, and point at its result. Reading that back turns a pointer into a plain number."""
    return (
        instruction(Opcode.CALL, constant=helper)
        + instruction(Opcode.STORE_WORD, _FRAME, _RESULT, _SPARE_WORD)
        + _point_to_stack(_THIRD, _SPARE_WORD)
    )


def _load(find_address: bytes) -> Handle:
    """A program that gives the word at the address which `find_address` leaves in the third register."""
    code = (
        instruction(Opcode.COPY, _CONTEXT, _FIRST)
        + find_address
        + _point_to_stack(_FIRST, _WORD_READ)
        + instruction(Opcode.MOVE, _SECOND, constant=8)
        + instruction(Opcode.CALL, constant=_PROBE_READ_KERNEL)
        + instruction(Opcode.LOAD_WORD, _RESULT, _FRAME, _WORD_READ)
        + instruction(Opcode.LOAD_WORD, _FIRST, _CONTEXT, 8)
        + instruction(Opcode.SHIFT_RIGHT, _RESULT, _FIRST)
        + instruction(Opcode.EXIT)
    )
    return bpf.load_program(bpf.PROG_RAW_TRACEPOINT, code, "pb_reader")


def _run(program: Handle, argument: int = 0, shift: int = 0) -> int:
    return bpf.run_once(program, struct.pack("=QQ", argument, shift))


def _run_for_word(program: Handle, argument: int = 0) -> int:
    """A program's result has 32 bits, so a word takes two runs."""
    return _run(program, argument, shift=32) << 32 | _run(program, argument)


class KernelMemory:
    """Reads numbers at kernel addresses. An address that cannot be read gives 0. Any thread may use it."""

    def __init__(self) -> None:
        self._program = _load(instruction(Opcode.LOAD_WORD, _THIRD, _CONTEXT))

    def u32(self, address: int) -> int:
        return _run(self._program, address)

    def u64(self, address: int) -> int:
        return _run_for_word(self._program, address)

    def close(self) -> None:
        self._program.close()


def current_task() -> int:
    """The address of this thread's struct task_struct."""
    with _load(_read_result_of(_GET_CURRENT_TASK)) as program:
        return _run_for_word(program)


def current_user_registers() -> int:
    """The address at which the kernel has the registers of this thread's program."""
    task = instruction(Opcode.CALL, constant=Helper.TYPED_TASK) + instruction(Opcode.COPY, _FIRST, _RESULT)
    with _load(task + _read_result_of(Helper.USER_REGISTERS)) as program:
        return _run_for_word(program)


def value_addresses(per_cpu_array: Handle, cpus: int) -> list[int]:
    """Where each CPU has its first value of a per-CPU array."""
    look_up = (
        instruction(Opcode.MOVE, _FIRST)
        + instruction(Opcode.STORE_WORD, _FRAME, _FIRST, _SPARE_WORD)
        + instruction(Opcode.LOAD_64, _FIRST, MAP_BY_DESCRIPTOR, constant=per_cpu_array.fd)
        + instruction(0)
        + _point_to_stack(_SECOND, _SPARE_WORD)
        + instruction(Opcode.LOAD_WORD, _THIRD, _CONTEXT)
    )
    with _load(look_up + _read_result_of(_MAP_LOOKUP_PERCPU_ELEM)) as program:
        return [_run_for_word(program, cpu) for cpu in range(cpus)]
