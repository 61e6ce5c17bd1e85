"""The code in one process's memory."""

from __future__ import annotations

import bisect
import mmap
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.host import maps
from perfbpfd.host.elf.libdw import Rule
from perfbpfd.host.maps import Mapping
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import rules
from perfbpfd.reading.stacks.code import ElfCode, MappedCode
from perfbpfd.reading.stacks.files import VDSO, Files
from perfbpfd.reading.stacks.frames import GENERATED, NOWHERE, packed
from perfbpfd.reading.stacks.jit import JitCode
from perfbpfd.reading.stacks.learned import Learned
from perfbpfd.reading.stacks.messages import Maps, PackedStack, WantsMaps, WantsMemory
from perfbpfd.reading.stacks.rules import NamedRule
from perfbpfd.reading.stacks.runtimes.base import GeneratedCode, Runtime
from perfbpfd.reading.stacks.runtimes.known import may_generate_code
from perfbpfd.reading.stacks.runtimes.libraries import has_tables_in_memory

_IN_NO_CODE: NamedRule = (NOWHERE, *rules.compact(None))
# The kernel's page of single steps and of the address that a return probe returns to.
_OF_UPROBES = "[uprobes]"
_MOST_ANCESTORS = 8
_MOST_RULES = 1 << 15
# A label is printed at the latest sweep, so what a process had mapped is kept for this long, in nanoseconds.
KEPT = 30 * 10**9
_MOST_REPLACED = 256
# The times of files come from a coarse clock.
_SLACK = 10**9


def _is_generated(mapping: Mapping) -> bool:
    return mapping.path.startswith(("/memfd:", "/dev/zero")) if mapping.inode else mapping.path != VDSO


class Space:
    """The code of one process, from its fork or exec on."""

    def __init__(self, files: Files, pids: tuple[int, ...], began: int, mappings: Iterable[Mapping] = ()) -> None:
        """`pids` are the process and its ancestors. `began` is monotonic, or 0 if it is not known."""
        self.pids = pids
        self.began = began
        self.mappings = list(mappings)
        self.learned = Learned()
        self._files = files
        self._code: dict[Mapping, MappedCode] = {}
        # What a runtime's own tables tell of the code that it generates. Any other is `_jit`.
        self.generated: GeneratedCode | None = None
        self._jit: JitCode | None = None
        # That of the hit whose addresses are being named.
        self._time = 0
        self._looked_at = 0.0
        # The latest mappings that others have replaced: when, and with their code if that had been read.
        self._replaced: list[tuple[int, Mapping, MappedCode | None]] = []

    def forked(self, pid: int, began: int) -> Space:
        child = Space(self._files, (pid, *self.pids[:_MOST_ANCESTORS]), began, self.mappings)
        child._code = dict(self._code)
        if not any(map(_is_generated, self.mappings)):
            child.learned, self.learned.is_shared = self.learned, True
        return child

    def forget(self) -> None:
        """Let go of all that was read."""
        self._code, self._jit, self.learned = {}, None, Learned()
        if self.generated:
            self.generated.forget_frames()
        self._replaced = [(when, mapping, None) for when, mapping, _ in self._replaced]

    def add(self, new: Mapping) -> None:
        first = bisect.bisect(self.mappings, new.start, key=lambda each: each.end)
        end = bisect.bisect_left(self.mappings, new.end, key=lambda each: each.start)
        covered, pieces = self.mappings[first:end], [new]
        is_inside = bool(covered) and covered[0].start <= new.start and new.end <= covered[0].end
        if is_inside and _is_generated(new) and _is_generated(covered[0]):
            return
        if covered and covered[0].start < new.start:
            pieces.insert(0, covered[0]._replace(end=new.start))
        if covered and (last := covered[-1]).end > new.end:
            pieces.append(last._replace(start=new.end, offset=last.offset + new.end - last.start))
        self.mappings[first:end] = pieces
        self._replaced = [*self._replaced, *((new.time, each, self._code.pop(each, None)) for each in covered)]
        del self._replaced[:-_MOST_REPLACED]
        if covered or self.learned.is_shared:
            self.learned = Learned()

    def _mapping_at(self, address: int) -> Mapping | None:
        position = bisect.bisect(self.mappings, (address + 1,)) - 1
        mapping = self.mappings[position] if position >= 0 else None
        return mapping if mapping and address < mapping.end else None

    def _locate(self, address: int) -> tuple[MappedCode, int] | None:
        """The code at an address, and the offset in it."""
        mapping = self._mapping_at(address)
        if mapping is None or mapping.path == _OF_UPROBES:
            return None
        # A memfd that is an ELF file is a program or a library. Any other holds generated code, as for .NET.
        if _is_generated(mapping) and not (mapping.is_memfd and isinstance(self._code_of(mapping), ElfCode)):
            if self._jit is None:
                began = self.began + wall_clock_offset() - _SLACK
                self._jit = JitCode(self._files, self.pids[0], began, self._unnamed_code)
                self._jit.move_to(self._time)
            return self._jit, address
        return self._code_of(mapping), address - mapping.start + mapping.offset

    def _code_of(self, mapping: Mapping) -> MappedCode:
        if mapping not in self._code:
            self._code[mapping] = self._files.code(mapping, self.pids)
        return self._code[mapping]

    def _of_files(self) -> list[Mapping]:
        """The mappings of programs and libraries, from the lowest address."""
        return [each for each in self.mappings if each.inode and not _is_generated(each)]

    def read_files(self, deadline: float) -> None:
        """Read the program, and then its libraries as they were loaded, which is from the highest address down."""
        files = self._of_files()
        for mapping in (*files[:1], *reversed(files[1:])):
            if time.monotonic() < deadline:
                # The first address that is named in a file also pays for the index of its DWARF.
                self._named_rule_in(self._code_of(mapping), mapping.offset + (mapping.end - mapping.start) // 2)

    def _runtime_of(self, mapping: Mapping) -> Runtime | None:
        return self._files.runtimes.get(self._code_of(mapping))

    def _unnamed_code(self, has_perf_map: bool) -> PackedStack:
        """The frame for generated code without a name. The first file is nearly always the program."""
        if self.generated:
            return self.generated.unnamed
        files = self._of_files()
        runtimes = map(self._runtime_of, [*(each for each in files if may_generate_code(each.path)), *files[:1]])
        return next((each.unnamed_code(has_perf_map) for each in runtimes if each), GENERATED)

    def find_generated_code(self, mapping: Mapping) -> GeneratedCode | None:
        """Begin to follow the tables of the runtime in a library, if it has any."""

        def open_memory() -> Handle | None:
            memory = self._files.ask(WantsMemory(self.pids[0], mapping.start))
            return Handle(memory.fd) if memory else None

        if self.generated is None and has_tables_in_memory(mapping.path) and (runtime := self._runtime_of(mapping)):
            self.generated = runtime.generated_code(mapping, open_memory)
        return self.generated

    def reading_tables(self) -> AbstractContextManager[None]:
        """A read of a process's memory may hang, like one of a file."""
        return self._files.reading(None)

    def _named_rule_in(self, code: MappedCode, offset: int) -> NamedRule:
        with self._files.reading(code.copy):
            return code.named_rule(offset)

    def _function_in(self, code: MappedCode, offset: int) -> PackedStack:
        with self._files.reading(code.copy):
            return code.function_at(offset)

    def named_rule(self, address: int) -> NamedRule:
        if known := self.learned.rules.get(address + 1):
            return known
        located = self._locate(address)
        if located is None:
            return _IN_NO_CODE
        if len(self.learned.rules) >= _MOST_RULES:
            self.learned.clear()
        (code, offset), rule = located, self._named_rule_in(*located)
        if (runtime := self._files.runtimes.get(code)) and runtime.is_interpreter:
            self.learned.interpreter = runtime
            self.learned.in_interpreter[address + 1] = runtime.is_evaluator(offset)
        # The walk must come to such code without a rule, and then leave it to the runtime.
        if not (self.generated and address in self.generated.addresses):
            self.learned.rules[address + 1] = rule
        return rule

    def rule(self, address: int) -> Rule | None:
        located = self._locate(address)
        return located[0].rule(located[1]) if located else None

    def has_code_up_to(self, end: int) -> bool:
        mapping = self._mapping_at(end - 1)
        return mapping is not None and mapping.end - end < mmap.PAGESIZE

    def _variable_at(self, address: int) -> PackedStack | None:
        """Only code is known to be mapped, but a file's data lies at a fixed distance from that, on either side."""
        position = bisect.bisect(self.mappings, (address + 1,))
        for mapping in self.mappings[max(position - 1, 0) : position + 1]:
            located = self._locate(mapping.start) if mapping.inode else None
            if located and (name := located[0].variable_near(located[1], address - mapping.start)):
                return packed(Frame(name, has_symbol=True))
        return None

    def functions_lately_at(self, address: int) -> Iterator[PackedStack]:
        """The function or the variable that is there now, and the functions that it has replaced."""
        self.move_to(time.monotonic_ns())
        is_data = self._mapping_at(address) is None
        located = self._locate(address)
        yield self._function_in(*located) if located else (is_data and self._variable_at(address)) or NOWHERE
        too_old = time.monotonic_ns() - KEPT
        for when, mapping, code in self._replaced:
            if when > too_old and mapping.start <= address < mapping.end and not _is_generated(mapping):
                offset = address - mapping.start + mapping.offset
                yield self._function_in(code or self._files.code(mapping, self.pids), offset)
        if self._jit:
            with self._files.reading(self._jit.copy):
                replaced = self._jit.functions_since(too_old, address)
            yield from replaced

    def has_reused_generated_code(self) -> bool:
        """Whether generated code has been replaced at any address since the last call."""
        self.refresh_generated_names(time.monotonic_ns())
        is_reused = self._jit is not None and self._jit.is_reused
        if self._jit:
            self._jit.is_reused = False
        return is_reused

    def refresh_generated_names(self, needed_at: int) -> None:
        """Make sure that the names which generated code had at this time are known."""
        if self._jit and self._jit.refresh(needed_at):
            self.learned = Learned()
        if self.generated and not self.generated.addresses:
            self.look_at_generated_code()

    def look_at_generated_code(self) -> None:
        """Until a runtime has started, its code was taken for any other."""
        assert self.generated
        before = self.generated.addresses
        with self.reading_tables():
            self.generated.look()
        if self.generated.addresses != before:
            self._jit, self.learned = None, Learned()

    def move_to(self, when: int) -> None:
        """Name generated code as it was at this time."""
        self._time = when
        if self._jit and self._jit.move_to(when):
            self.learned = Learned()

    def look_for(self, address: int) -> bool:
        """Ask /proc for code that no record has told of, as after mremap(). Tells whether it was found."""
        if self._mapping_at(address) or time.monotonic() < self._looked_at + 1:
            return False
        self._looked_at = time.monotonic()
        found = self._files.ask(WantsMaps(self.pids[0])) or Maps({})
        present = maps.parse(found.lines.get(self.pids[0], b""), time.monotonic_ns())
        known = {(each.start, each.inode) for each in self.mappings}
        # By now the process may run another program.
        if known and known.isdisjoint((each.start, each.inode) for each in present):
            return False
        for mapping in present:
            if not (self._mapping_at(mapping.start) and self._mapping_at(mapping.end - 1)):
                self.add(mapping)
        return self._mapping_at(address) is not None
