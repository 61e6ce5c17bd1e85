"""The code behind a mapping: the function at each offset, and the rule that leads to its caller."""

from __future__ import annotations

import bisect
import mmap
import os

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import golang
from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.libdw import Rule, Rules
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.host.elf.stubs import stub_names
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import PF_X, STT_OBJECT
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import dwarf, rules
from perfbpfd.reading.stacks.frames import packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.name_table import NameTable
from perfbpfd.reading.stacks.rules import NUMBERING, CompactRule, NamedRule

if MACHINE == "aarch64":
    # The disassembler takes 10 MB, and only that machine's vDSO needs it.
    from perfbpfd.host.elf.code import Disassembly

_LONGEST_NAME = 1024
# Only the linker calls such a function by this name.
_GO_ASSEMBLY = ".abi0"
# The dynamic linker's first instructions have no rule. They reach no further than this from its entry.
_LONGEST_START = 128
# On x86-64: the instruction, and the bytes from there to the return in the parent.
_SYSCALL, _END_OF_CLONE = b"\x0f\x05", 10
_OF_COMPACT_RULES = (NUMBERING.frame_pointer,)
_ALL_REGISTERS = tuple(number for number in range(len(NUMBERING.names)) if number != NUMBERING.stack_pointer)
# On arm64 a signal handler returns to this function of the vDSO. The registers lie in the frame from this offset on.
_SIGNAL_RETURN, _SIGNAL_REGISTERS = "__kernel_rt_sigreturn", 312
_AFTER_SIGNAL = Rule(
    (*dwarf.register_plus(NUMBERING.stack_pointer, _SIGNAL_REGISTERS + WORD * 31), (dwarf.DEREF, 0, 0)),
    dwarf.register_plus(NUMBERING.stack_pointer, _SIGNAL_REGISTERS + WORD * 32),
    {n: dwarf.register_plus(NUMBERING.stack_pointer, _SIGNAL_REGISTERS + WORD * n) for n in _ALL_REGISTERS},
    is_signal=True,
)


class MappedCode:
    """The code behind a mapping.

    This base class stands for a file that could not be read: its frames have only their offsets, and stacks end there.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        # The file that it was read from, which is blamed if work on it ends the unwinder.
        self.copy: Copy | None = None
        self._build_id = ""
        self._frames: dict[int, PackedStack] = {}

    def _frame(self, offset: int, name: str = "") -> PackedStack:
        if offset not in self._frames:
            shown = name[:_LONGEST_NAME] or f"{os.path.basename(self.path)}+{offset:#x}"
            self._frames[offset] = packed(Frame(shown, self.path, offset, self._build_id, has_symbol=bool(name)))
        return self._frames[offset]

    def named_rule(self, offset: int) -> NamedRule:
        return self._frame(offset), *rules.compact(None)

    def rule(self, offset: int) -> Rule | None:
        """The rule for all registers."""
        return None

    def variable_near(self, offset: int, distance: int) -> str:
        """The name of the variable that lies so far in memory from the code at an offset, or nothing."""
        return ""


def _preference(symbol: ElfSymbol) -> tuple[bool, int, int, str]:
    """Of several names for one function, the one that people know best sorts first."""
    return symbol.is_local, len(symbol.name) - len(symbol.name.lstrip("_")), len(symbol.name), symbol.name


def _frameless_in_vdso(image: Image, symbols: Symbols) -> list[range]:
    """arm64's vDSO has no rules, but the functions that read the clock leave the stack alone."""
    if MACHINE != "aarch64" or all(each.name != _SIGNAL_RETURN for each in symbols.dynamic):
        return []
    code = Disassembly(image, symbols)
    frameless = (each for each in symbols.functions if each.size and not code.makes_frame(each.address))
    return [range(each.address, each.address + each.size) for each in frameless]


def _ends_of_clone(image: Image, symbols: Symbols) -> dict[int, range]:
    """glibc ends the rules of clone() and clone3() before the system call. This is the rest, by each one's start."""
    ends = ((start, start + size) for start, size in image.described_code.items() if "__clone" in symbols.by_name)
    undescribed = ((start, end) for start, end in ends if end not in image.described_code)
    return {start: range(end, end + _END_OF_CLONE) for start, end in undescribed if image.read(end, 2) == _SYSCALL}


class ElfCode(MappedCode):
    """An executable or a library. All that is needed of it is read at once, so that it does not stay open."""

    def __init__(self, path: str, image: Image, debug: Image | None) -> None:
        super().__init__(path)
        symbols = Symbols(image, debug)
        self._build_id = image.build_id
        self._entry = image.file.header().e_entry
        self._segments = [(each.p_offset, each.p_filesz, each.p_vaddr - each.p_offset) for each in image.loaded]
        self._code_segments = [each for each, of in zip(self._segments, image.loaded, strict=True) if of.p_flags & PF_X]
        ends_of_clone = _ends_of_clone(image, symbols)
        # Code that may have no rule, and is known to have no frame.
        self._frameless = [*(image.span(name) for name in STUBS if name in image.sections), *ends_of_clone.values()]
        self._frameless += _frameless_in_vdso(image, symbols)
        functions = {start: (size, "") for start, size in image.described_code.items()}
        functions |= {start: (end.stop - start, "") for start, end in ends_of_clone.items()}
        for start, aliases in symbols.at_address.items():
            size = max(each.size for each in aliases) or image.described_code.get(start, 1)
            functions[start] = size, min(aliases, key=_preference).name.removesuffix(_GO_ASSEMBLY)
        functions |= {at: (size, f"{name}@plt") for at, size, name in stub_names(image, symbols)}
        self._signal_return = next((each.address for each in symbols.dynamic if each.name == _SIGNAL_RETURN), None)
        if self._signal_return is not None:
            functions[self._signal_return] = WORD, _SIGNAL_RETURN
        self._functions = NameTable(functions)
        variables = (each for each in symbols.all if each.type == STT_OBJECT and each.is_defined and each.size)
        preferred_last = sorted(variables, key=_preference, reverse=True)
        self._variables = NameTable({each.address: (each.size, each.name) for each in preferred_last})
        self._go = golang.FrameSizes(image, symbols.go) if symbols.go else None
        self._rules = Rules(ElfFile(os.dup(image.file.fd)))
        # Where each known rule stops holding, in order; and by that, the lowest address at which it was seen to hold.
        self._ends: list[int] = []
        self._compact_rules: dict[int, tuple[int, CompactRule]] = {}
        self._whole_rules: dict[int, Rule | None] = {}

    def _address(self, offset: int) -> int:
        for first, size, shift in self._segments:
            if 0 <= offset - first < size:
                return int(offset + shift)
        return -1

    def variable_near(self, offset: int, distance: int) -> str:
        # A mapping of code may begin with the end of another segment, in the same page of the file.
        shifts = [shift for first, size, shift in self._code_segments if first - mmap.PAGESIZE < offset < first + size]
        address = offset + shifts[0] + distance if shifts else -1
        _, name = self._variables.at(address) or (0, "")
        return name[:_LONGEST_NAME]

    def _lookup(self, address: int, registers: tuple[int, ...]) -> tuple[Rule | None, int]:
        """The rule at an address, and the address up to which it holds."""
        if self._go and (frame := self._go.at(address)):
            if frame.is_outermost or frame.switches_stack:
                return rules.OF_OUTERMOST if frame.is_outermost else None, frame.end
            return rules.with_frame_of(frame.size), frame.end
        if self._signal_return is not None and self._signal_return - 1 <= address < self._signal_return + WORD:
            return _AFTER_SIGNAL, address + 1
        if found := self._rules.at(address, registers):
            return found
        if 0 <= address - self._entry < _LONGEST_START:
            return rules.OF_OUTERMOST, address + 1
        return rules.with_frame_of(0) if any(address in span for span in self._frameless) else None, address + 1

    def _compact_rule(self, address: int) -> CompactRule:
        position = bisect.bisect(self._ends, address)
        if position < len(self._ends):
            lowest, compact = self._compact_rules[self._ends[position]]
            if address >= lowest:
                return compact
        rule, end = self._lookup(address, _OF_COMPACT_RULES)
        if end not in self._compact_rules:
            bisect.insort(self._ends, end)
        compact = rules.compact(rule)
        self._compact_rules[end] = address, compact
        return compact

    def named_rule(self, offset: int) -> NamedRule:
        address = self._address(offset)
        if address < 0:
            return super().named_rule(offset)
        named = address + 1 if address + 1 == self._signal_return else address
        if function := self._functions.at(named):
            start, name = function
            return self._frame(offset - address + start, name), *self._compact_rule(address)
        return self._frame(offset), *self._compact_rule(address)

    def rule(self, offset: int) -> Rule | None:
        if offset not in self._whole_rules:
            address = self._address(offset)
            self._whole_rules[offset] = self._lookup(address, _ALL_REGISTERS)[0] if address >= 0 else None
        return self._whole_rules[offset]
