"""Compiled code: filling in its placeholders, putting it behind a switch, and loading it."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import NamedTuple

from perfbpfd.base.errors import PRIVILEGE_REMEDY, Place, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders import linking
from perfbpfd.compiling.loaders.handover_code import handover_code
from perfbpfd.compiling.loaders.short_records import Sender
from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import (
    INSTRUCTION_SIZE,
    KERNEL_FUNCTION,
    MAP_BY_DESCRIPTOR,
    MAP_VALUE,
    Helper,
    Instruction,
    Opcode,
    instruction,
)
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.probes.sources.base import AttachPoint

# A jump can pass 32,767 instructions, but the kernel makes a program longer as it inlines and blinds.
_LONGEST_JUMP = 4096
# An exit of a user's program that lies further from its start keeps its own result.
_FARTHEST_EXIT = 16384
# The source registers by which a 64-bit load asks for the site's id and its number. They are ours, not the kernel's.
_SITE_ID, _SITE_NUMBER = 7, 8
# The same for the token of its hooks and the address of their switch, if the code looks at that by itself.
_TOKEN, _SWITCH = 9, 10
_RESULT_REGISTER, _CONTEXT_REGISTER, _SPARE_REGISTER, _SAVED_REGISTER = 0, 1, 2, 6
# Generated code calls a function of the kernel's as it would a helper, by its id in BTF, which is far above this.
_LAST_HELPER = 255
_LOG_LINES = 4
DAMAGE_REMEDY = "it may be damaged: copy or build it again"


class Gate(NamedTuple):
    """Lets a program run only while the first word of the map `fd` holds `token`."""

    fd: int
    token: int
    # The map in which a uprobe notes the hits that it turns away, if it is to take over from another.
    handover_fd: int | None = None


def _returning(verdict: int) -> bytes:
    return instruction(Opcode.MOVE, _RESULT_REGISTER, constant=verdict) + instruction(Opcode.EXIT)


def _gated(length: int | None, gate: Gate, verdict: int) -> tuple[bytes, bytes]:
    """What to put before and after a program. While the gate is open, it costs four machine instructions.

    `length` is that of the program in instructions, or None if nothing may follow it.
    """
    load = (
        instruction(Opcode.LOAD_64, _SPARE_REGISTER, MAP_VALUE, constant=gate.fd)
        + instruction(0)
        + instruction(Opcode.LOAD_WORD, _SPARE_REGISTER, _SPARE_REGISTER)
    )
    leave = _returning(verdict)
    # The way out goes last if a jump reaches that far, since x86's JIT makes every exit but the first a jump.
    if length is not None and length <= _LONGEST_JUMP:
        return load + instruction(Opcode.JUMP_UNLESS_EQUAL, _SPARE_REGISTER, offset=length, constant=gate.token), leave
    skip = instruction(
        Opcode.JUMP_IF_EQUAL, _SPARE_REGISTER, offset=len(leave) // INSTRUCTION_SIZE, constant=gate.token
    )
    return load + skip + leave, b""


def _only_if(jump: Opcode, constant: int, *steps: bytes) -> bytes:
    """What to put before a program so that it runs only if `jump` is taken on the result of the steps and `constant`.

    The steps may call helpers, which overwrite the register that holds the context.
    """
    leave = _returning(0)
    return (
        instruction(Opcode.COPY, _SAVED_REGISTER, _CONTEXT_REGISTER)
        + b"".join(steps)
        + instruction(jump, _RESULT_REGISTER, offset=len(leave) // INSTRUCTION_SIZE, constant=constant)
        + leave
        + instruction(Opcode.COPY, _CONTEXT_REGISTER, _SAVED_REGISTER)
    )


def _only_for(pid: int) -> bytes:
    """What to put before a program so that it runs in one process only.

    The kernel itself runs a return probe's program in any process that has the breakpoint, and tells
    processes apart by their memory, which a child of vfork shares.
    """
    return _only_if(
        Opcode.JUMP_IF_EQUAL,
        pid,
        instruction(Opcode.CALL, constant=Helper.PID_AND_TID),
        instruction(Opcode.MOVE, _SPARE_REGISTER, constant=32),
        instruction(Opcode.SHIFT_RIGHT, _RESULT_REGISTER, _SPARE_REGISTER),
    )


def _only_with_task_bit(offset: int, bit: int, is_set: bool) -> bytes:
    """What to put before a program so that it runs only if this bit of the running task is set, or only if clear."""
    return _only_if(
        Opcode.JUMP_IF_EQUAL,
        is_set << bit,
        instruction(Opcode.CALL, constant=Helper.TYPED_TASK),
        instruction(Opcode.LOAD_32, _RESULT_REGISTER, _RESULT_REGISTER, offset),
        instruction(Opcode.AND, _RESULT_REGISTER, constant=1 << bit),
    )


def _only_with_selector(offset: int, number: int) -> bytes:
    """What to put before a program so that it runs only if one of the task's registers has this 16-bit number."""
    return _only_if(
        Opcode.JUMP_IF_EQUAL,
        number,
        instruction(Opcode.CALL, constant=Helper.TYPED_TASK),
        instruction(Opcode.COPY, _CONTEXT_REGISTER, _RESULT_REGISTER),
        instruction(Opcode.CALL, constant=Helper.USER_REGISTERS),
        instruction(Opcode.LOAD_16, _RESULT_REGISTER, _RESULT_REGISTER, offset),
    )


def _unreached_tail_call() -> bytes:
    """A tail call that is always jumped over. Before a uprobe's program, it keeps the variables on the task's stack.

    From Linux 6.13, a program with 64 bytes of variables or more gets one stack for each CPU instead. A uprobe's
    program can be preempted by another run of itself, which then overwrites them. A program with a tail call gets
    no such stack, and the kernel looks for one before it removes code that is never reached.
    """
    return (
        instruction(Opcode.MOVE, _RESULT_REGISTER, constant=0)
        + instruction(Opcode.JUMP_IF_EQUAL, _RESULT_REGISTER, offset=1, constant=0)
        + instruction(Opcode.CALL, constant=Helper.TAIL_CALL)
    )


def _force_verdict(code: bytearray, length: int, verdict: int) -> bytes:
    """Send each exit among the first `length` instructions back to one that returns `verdict`, and return that.

    It goes just before the code, so that no subprogram moves.
    """
    size, leave = INSTRUCTION_SIZE, _returning(verdict)
    for index in range(min(length, _FARTHEST_EXIT)):
        if code[index * size] == Opcode.EXIT:
            code[index * size : (index + 1) * size] = instruction(Opcode.JUMP, offset=-index - 1 - len(leave) // size)
    return instruction(Opcode.JUMP, offset=len(leave) // size) + leave


@frozen
class Bytecode:
    """One compiled function, which names its maps and its site by placeholders."""

    code: bytes
    # For a user's program: the place and the text of the line that each instruction comes from.
    lines: Mapping[int, tuple[Place, str]] = field(default_factory=dict)
    generated: bool = True
    # The first instruction of its subprograms, if it has any.
    subprograms_start: int | None = None
    # A further subprogram that the code calls, and that goes right behind it.
    sender: Sender | None = None

    def _instructions(self, opcode: Opcode, code: bytearray) -> Iterator[tuple[int, Instruction]]:
        """Each instruction of one kind, with its offset. A change to it is a change to `code`."""
        for found in re.finditer(bytes([opcode]), self.code[::INSTRUCTION_SIZE]):
            yield INSTRUCTION_SIZE * found.start(), Instruction.from_buffer(code, INSTRUCTION_SIZE * found.start())

    def placeholders(self) -> set[int]:
        """Those of the maps that it uses."""
        loads = self._instructions(Opcode.LOAD_64, bytearray(self.code))
        return {load.imm for _, load in loads if load.src_reg in (MAP_BY_DESCRIPTOR, MAP_VALUE)}

    def patched(self, maps: Mapping[int, int], site_id: int = 0, site_number: int = 0) -> bytearray:
        """The code with the maps' descriptors and the site's id and number in the place of their placeholders."""
        constants = {_SITE_ID: site_id, _SITE_NUMBER: site_number}
        code, size = bytearray(self.code), INSTRUCTION_SIZE
        for at, load in self._instructions(Opcode.LOAD_64, code):
            if load.src_reg in (MAP_BY_DESCRIPTOR, MAP_VALUE):
                if load.imm not in maps:
                    raise ProbeError(Reason.COMPILE, "its code uses a map that it does not have", DAMAGE_REMEDY)
                load.imm = maps[load.imm]
            elif self.generated and (constant := constants.get(load.src_reg)) is not None:
                load.src_reg, load.imm = 0, constant & 0xFFFFFFFF
                Instruction.from_buffer(code, at + size).imm = constant >> 32
        for _, call in self._instructions(Opcode.CALL, code) if self.generated else ():
            if call.src_reg == 0 and call.imm > _LAST_HELPER:
                call.src_reg = KERNEL_FUNCTION
        return code

    def _fill_in_gate(self, code: bytearray, gate: Gate) -> bool:
        """Give the switch and the token to code that asks for them. Returns whether it does."""
        asked = [load for _, load in self._instructions(Opcode.LOAD_64, code) if load.src_reg in (_TOKEN, _SWITCH)]
        for load in asked:
            load.src_reg, load.imm = (0, gate.token) if load.src_reg == _TOKEN else (MAP_VALUE, gate.fd)
        return bool(asked)

    def load(
        self,
        point: AttachPoint,
        name: str,
        maps: Mapping[int, int],
        site_id: int = 0,
        site_number: int = 0,
        gate: Gate | None = None,
    ) -> Handle:
        """Load the program for this point. Raises ProbeError if the kernel refuses it."""
        with contextlib.ExitStack() as stack:
            code = self.patched({**maps, **stack.enter_context(self._own_maps(point))}, site_id, site_number)
            opening, ending = self._frame(code, point, gate)
            if self.sender:
                code += self.sender.code(stack.enter_context(self.sender.open_buffers()))
            shift = len(opening) // INSTRUCTION_SIZE
            btf_fd = stack.enter_context(bpf.module_btf(point.module)).fd if point.module and point.btf_id else 0
            target = {"expected_attach_type": point.attach_type, "attach_btf_id": point.btf_id}
            try:
                whole = opening + code + ending
                return self._hand_to_kernel(point.program_type, whole, name, shift, attach_btf_obj_fd=btf_fd, **target)
            except bpf.VerifierError as error:
                raise self._explain(error, shift) from error

    def _frame(self, code: bytearray, point: AttachPoint, gate: Gate | None) -> tuple[bytes, bytes]:
        """What to put before and after the code at this point."""
        opening = ending = b""
        length = len(code) // INSTRUCTION_SIZE
        if point.verdict and not self.generated:
            opening = _force_verdict(code, self.subprograms_start or length, point.verdict)
        if gate and not (self.generated and self._fill_in_gate(code, gate)):
            may_be_followed = self.generated and not linking.routine_starts(code)
            before, ending = _gated(length if may_be_followed else None, gate, point.verdict or point.idle_verdict)
            opening = before + opening
            if gate.handover_fd is not None and point.copy is not None:
                opening = handover_code(gate.handover_fd, gate.fd, gate.token) + opening
        if point.pid is not None:
            opening = _only_for(point.pid) + opening
        if point.selector:
            opening = _only_with_selector(*point.selector) + opening
        if point.task_bit:
            opening = _only_with_task_bit(*point.task_bit) + opening
        if point.copy is not None:
            opening = _unreached_tail_call() + opening
        return opening, ending

    def _own_maps(self, point: AttachPoint) -> contextlib.AbstractContextManager[Mapping[int, int]]:
        """By placeholder, the descriptors of maps that the program at this point shares with no other."""
        return contextlib.nullcontext({})

    def _hand_to_kernel(self, program_type: int, code: bytes, name: str, shift: int, **further: int) -> Handle:
        """`shift` is how many instructions have been put before the program's own."""
        with linking.described(linking.routine_starts(code) if self.generated else (), name) as of_routines:
            return bpf.load_program(program_type, code, name, b"GPL", **further, **of_routines)

    def _refused_instruction(self, error: bpf.VerifierError, first_instruction: int) -> int | None:
        """The last of the program's own instructions that the verifier looked at."""
        looked_at = [int(each) - first_instruction for each in re.findall(r"^(\d+): \(", error.log, re.MULTILINE)]
        return next((each for each in reversed(looked_at) if each < len(self.code) // INSTRUCTION_SIZE), None)

    def _line_of(self, index: int | None) -> tuple[Place | None, str]:
        before = [number for number in self.lines if index is not None and number <= index]
        return self.lines[max(before)] if before else (None, "")

    def _explain(self, error: bpf.VerifierError, first_instruction: int) -> ProbeError:
        """What the verifier said, with the user's own line if it is known."""
        said = [line for line in error.log.splitlines() if line.strip() and not line.startswith("processed ")]
        if not said:
            message = f"the kernel does not load its program: {describe(error)}"
            if error.errno == errno.EPERM:
                return ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY)
            is_short = error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
            return ProbeError(Reason.RESOURCES if is_short else Reason.ATTACH, message)
        place, text = self._line_of(self._refused_instruction(error, first_instruction))
        message = f"the verifier refuses its program: {said[-1]}"
        return ProbeError(Reason.VERIFIER, message, text, *said[-_LOG_LINES:-1], place=place)
