"""One program of an object. Unlike bcc's, it comes with subprograms, types and lines for the kernel."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import TypeVar

from perfbpfd.base.errors import Place, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.objects.relocated import Relocated
from perfbpfd.compiling.loaders.objects.usdt import ArgumentsTable
from perfbpfd.compiling.loaders.short_records import SENDER_NAME
from perfbpfd.host.btf import FUNC, Btf
from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import FuncInfo, LineInfo
from perfbpfd.kernel.instructions import INSTRUCTION_SIZE, Instruction, Opcode
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.sources.base import AttachPoint

# The source registers by which a 64-bit load names a variable of the kernel, and a call one of its functions.
_KERNEL_VARIABLE, _KERNEL_FUNCTION = 3, 2

Info = TypeVar("Info", FuncInfo, LineInfo)


def _array(info_type: type[Info], raw: bytes, shift: int = 0) -> ctypes.Array[Info]:
    """The records for a program that has gained `shift` instructions at its start, where the first must stay."""
    infos = (info_type * (len(raw) // ctypes.sizeof(info_type))).from_buffer_copy(raw)
    for info in infos[1:]:
        info.insn_off += shift
    return infos


def _uses_a_module(code: bytes) -> bool:
    """Whether it names a module's variable or function, which it does by a descriptor that only the child had."""
    instructions = (Instruction * (len(code) // INSTRUCTION_SIZE)).from_buffer_copy(code)
    return any(
        (each.code == Opcode.CALL and each.src_reg == _KERNEL_FUNCTION and each.off)
        or (each.code == Opcode.LOAD_64 and each.src_reg == _KERNEL_VARIABLE and following.imm)
        for each, following in itertools.pairwise(instructions)
    )


@frozen
class ObjectCode(Bytecode):
    """`functions` and `line_infos` are arrays of the kernel's FuncInfo and LineInfo."""

    btf: bytes = field(default=b"", repr=False)
    functions: bytes = b""
    line_infos: bytes = b""
    # The id of the sender's type in the BTF.
    sender_type: int = 0
    licence: bytes = b""
    flags: int = 0
    usdt: ArgumentsTable | None = None
    # By instruction: the type or field that it needs and this kernel lacks. That is no fault unless it is reached.
    unmatched: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, name: str, relocated: Relocated, btf: Btf, licence: bytes, flags: int, usdt: ArgumentsTable | None
    ) -> ObjectCode:
        """The program of this name. Its code still names the maps by the child's descriptors."""
        program = relocated.programs[name]
        if _uses_a_module(program.code):
            message = f"{name} uses a module's function or variable through __ksym, which cannot be loaded here"
            raise ProbeError(Reason.UNSUPPORTED, message, "use those of the kernel proper")
        starts = {btf.name_of(each.type_id): each.insn_off for each in _array(FuncInfo, program.functions)}
        lines = {
            each.insn_off: (Place(btf.string(each.file_name_off), each.line), btf.string(each.line_off).strip())
            for each in _array(LineInfo, program.lines)
            if each.line
        }
        unmatched = {
            starts[function] + offset: subject
            for (function, offset), subject in relocated.unmatched.items()
            if function in starts
        }
        return cls(
            program.code,
            lines,
            generated=False,
            subprograms_start=min(filter(None, starts.values()), default=None),
            btf=relocated.btf,
            functions=program.functions,
            line_infos=program.lines,
            sender_type=btf.find(SENDER_NAME, FUNC),
            licence=licence,
            flags=flags,
            usdt=usdt,
            unmatched=unmatched,
        )

    @contextlib.contextmanager
    def _own_maps(self, point: AttachPoint) -> Iterator[Mapping[int, int]]:
        if self.usdt is None or point.usdt_arguments is None:
            yield {}
        else:
            with self.usdt.create(point.usdt_arguments) as table:
                yield {self.usdt.placeholder: table.fd}

    def _hand_to_kernel(self, program_type: int, code: bytes, name: str, shift: int, **further: int) -> Handle:
        raw_functions, raw_lines, end = self.functions, self.line_infos, len(self.code) // INSTRUCTION_SIZE
        # If one subprogram has a type and a line, the kernel wants them of all.
        if self.sender and raw_functions:
            raw_functions += bytes(FuncInfo(insn_off=end, type_id=self.sender_type))
        if self.sender and raw_lines:
            raw_lines += bytes(LineInfo(insn_off=end))
        functions, lines = _array(FuncInfo, raw_functions, shift), _array(LineInfo, raw_lines, shift)
        with bpf.load_btf(self.btf) as btf:
            return bpf.load_program(
                program_type,
                code,
                name,
                self.licence,
                prog_flags=self.flags,
                prog_btf_fd=btf.fd,
                func_info=ctypes.addressof(functions),
                func_info_cnt=len(functions),
                func_info_rec_size=ctypes.sizeof(FuncInfo),
                line_info=ctypes.addressof(lines),
                line_info_cnt=len(lines),
                line_info_rec_size=ctypes.sizeof(LineInfo),
                **further,
            )

    def _explain(self, error: bpf.VerifierError, first_instruction: int) -> ProbeError:
        refused = self._refused_instruction(error, first_instruction)
        if refused is None or refused not in self.unmatched:
            return super()._explain(error, first_instruction)
        place, text = self._line_of(refused)
        message = f"its program cannot be relocated: this kernel has no {self.unmatched[refused] or 'such type'}"
        remedy = "load the module that has it, or test for it with bpf_core_field_exists()"
        return ProbeError(Reason.MISMATCH, message, text, remedy, place=place)
