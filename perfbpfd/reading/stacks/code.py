"""The code behind a mapping: the function at each offset, and the rule that leads to its caller."""

from __future__ import annotations

import bisect
import itertools
import mmap
import os

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import golang
from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.layouts.undescribed import UndescribedCode
from perfbpfd.host.elf.libdw import Rule, Rules
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.host.elf.stubs import stub_names
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import PF_X, STT_OBJECT
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import rules, signal_frames
from perfbpfd.reading.stacks.debug_info import DebugInfo
from perfbpfd.reading.stacks.frames import packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.name_table import NameTable
from perfbpfd.reading.stacks.rules import NUMBERING, CompactRule, NamedRule
from perfbpfd.reading.stacks.traced_rules import TracedRules

_LONGEST_NAME = 1024
# Only the linker calls such a function by this name.
_GO_ASSEMBLY = ".abi0"
_MOST_PLACES_KEPT = 1 << 14
# On x86-64: the instruction, and the bytes from there to the return in the parent.
_SYSCALL, _END_OF_CLONE = b"\x0f\x05", 10
_OF_COMPACT_RULES = (NUMBERING.frame_pointer,)
_ALL_REGISTERS = tuple(number for number in range(len(NUMBERING.names)) if number != NUMBERING.stack_pointer)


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

    def _unpacked_frame(self, offset: int, name: str) -> Frame:
        shown = name[:_LONGEST_NAME] or f"{os.path.basename(self.path)}+{offset:#x}"
        return Frame(shown, self.path, offset, self._build_id, has_symbol=bool(name))

    def _frame(self, offset: int, name: str = "") -> PackedStack:
        if offset not in self._frames:
            self._frames[offset] = packed(self._unpacked_frame(offset, name))
        return self._frames[offset]

    def named_rule(self, offset: int) -> NamedRule:
        return self._frame(offset), *rules.compact(None)

    def function_at(self, offset: int) -> PackedStack:
        """The one function that has the code at an offset, without a line and without what is inlined there."""
        return self.named_rule(offset)[0]

    def rule(self, offset: int) -> Rule | None:
        """The rule for all registers."""
        return None

    def variable_near(self, offset: int, distance: int) -> str:
        """The name of the variable that lies so far in memory from the code at an offset, or nothing."""
        return ""


def _preference(symbol: ElfSymbol) -> tuple[bool, int, int, str]:
    """Of several names for one function, the one that people know best sorts first."""
    return symbol.is_local, len(symbol.name) - len(symbol.name.lstrip("_")), len(symbol.name), symbol.name


def _ends_of_clone(image: Image, symbols: Symbols) -> dict[int, range]:
    """glibc ends the rules of clone() and clone3() before the system call. This is the rest, by each one's start."""
    is_glibc = any(each.name == "__clone" and each.is_defined for each in symbols.all)
    ends = ((start, start + size) for start, size in image.described_code.items() if is_glibc)
    undescribed = ((start, end) for start, end in ends if end not in image.described_code)
    return {start: range(end, end + _END_OF_CLONE) for start, end in undescribed if image.read(end, 2) == _SYSCALL}


def _signal_return(symbols: Symbols, undescribed: UndescribedCode) -> range:
    """The addresses of the code that signal handlers return to, and of the byte before. Empty if there is none."""
    named = (each.address for each in symbols.dynamic if each.name == signal_frames.NAME and each.is_defined)
    start = next(itertools.chain(named, undescribed.find(signal_frames.INSTRUCTIONS)), None)
    return range(0) if start is None else range(start - 1, start + len(signal_frames.INSTRUCTIONS))


def _functions(image: Image, symbols: Symbols, described: dict[int, int]) -> dict[int, tuple[int, str]]:
    """The size and the name of each function, by its address. `described` has the sizes of the code with rules."""
    entry = image.file.header().e_entry
    # Assembly may leave the first function without a type.
    labels = [each for each in symbols.all if entry and each.address == entry and each.name.isidentifier()]
    named = ({entry: labels} if labels else {}) | symbols.at_address
    starts = sorted({*named, *described})
    functions, end_of_named = {}, 0
    for start, following in itertools.zip_longest(starts, starts[1:], fillvalue=0):
        if aliases := named.get(start):
            # Assembly may give no size. Unless symbols are missing, such a function reaches to the next.
            unsized = 1 if symbols.is_stripped else max(following - start, 1)
            name, _, size, *_ = aliases[0]
            if len(aliases) > 1:
                name, size = min(aliases, key=_preference).name, max(each.size for each in aliases)
            size = size or described.get(start, unsized)
            functions[start] = size, name.removesuffix(_GO_ASSEMBLY)
            end_of_named = start + size
        elif start >= end_of_named:  # one function may have several sets of rules
            functions[start] = described[start], ""
    return functions | {at: (size, f"{name}@plt") for at, size, name in stub_names(image, symbols)}


class ElfCode(MappedCode):
    """An executable or a library. All that is needed of it is read at once, so that it does not stay open."""

    def __init__(self, path: str, image: Image, symbols: Symbols | None = None, debug: DebugInfo | None = None) -> None:
        super().__init__(path)
        symbols = symbols or Symbols(image, None)
        self._debug = debug or DebugInfo()
        self._build_id = image.build_id
        self._segments = [(each.p_offset, each.p_filesz, each.p_vaddr - each.p_offset) for each in image.loaded]
        self._code_segments = [each for each, of in zip(self._segments, image.loaded, strict=True) if of.p_flags & PF_X]
        ends_of_clone = _ends_of_clone(image, symbols)
        # Code that may have no rule, and is known to have no frame.
        self._frameless = [*(image.span(name) for name in STUBS if name in image.sections), *ends_of_clone.values()]
        described = image.described_code | {start: end.stop - start for start, end in ends_of_clone.items()}
        self._traced = TracedRules(image, symbols, described | {at: go.size for at, go in symbols.go.items()})
        functions = _functions(image, symbols, described)
        self._signal_return = _signal_return(symbols, self._traced.code)
        if self._signal_return:
            functions[self._signal_return.start] = len(self._signal_return), signal_frames.NAME
            functions.pop(self._signal_return.start + 1, None)
        self._functions = NameTable(functions)
        variables = (each for each in symbols.all if each.type == STT_OBJECT and each.is_defined and each.size)
        preferred_last = sorted(variables, key=_preference, reverse=True)
        self._variables = NameTable({each.address: (each.size, each.name) for each in preferred_last})
        self._go = golang.FrameSizes(image, symbols.go) if symbols.go else None
        self._rules = Rules.of_eh_frame(ElfFile(os.dup(image.file.fd)))
        # Where each known rule stops holding, in order; and by that, the lowest address at which it was seen to hold.
        self._ends: list[int] = []
        self._compact_rules: dict[int, tuple[int, CompactRule]] = {}
        self._whole_rules: dict[int, Rule | None] = {}
        self._with_places: dict[int, PackedStack] = {}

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
        if address in self._signal_return:
            return signal_frames.RULE, address + 1
        for table in (self._rules, self._debug.rules):
            if table and (found := table.at(address, registers)):
                return found
        is_frameless = any(address in span for span in self._frameless)
        return rules.with_frame_of(0) if is_frameless else self._traced.at(address), address + 1

    def _compact_rule(self, address: int) -> CompactRule:
        position = bisect.bisect(self._ends, address)
        if position < len(self._ends):
            lowest, compact = self._compact_rules[self._ends[position]]
            if address >= lowest:
                return compact
        rule, end = self._lookup(address, _OF_COMPACT_RULES)
        if rule is None and self._traced.is_out_of_time:
            return rules.compact(None)
        if end not in self._compact_rules:
            bisect.insort(self._ends, end)
        compact = rules.compact(rule)
        self._compact_rules[end] = address, compact
        return compact

    def _function_around(self, offset: int) -> tuple[int, str]:
        """The offset at which the function around another begins, and its name, as far as they are known."""
        address = self._address(offset)
        start, name = self._functions.at(address) or (address, "")
        return offset - address + start, name

    def function_at(self, offset: int) -> PackedStack:
        return self._frame(*self._function_around(offset))

    def _frames_at(self, offset: int, address: int) -> PackedStack:
        """The inlined functions from the innermost, and then the one that has the code, each with its line."""
        if known := self._with_places.get(offset):
            return known
        (start, name), places = self._function_around(offset), self._debug.places_at(address)
        if not places:
            return self._frame(start, name)
        function = self._unpacked_frame(start, name)
        # At a function's first instruction, as at a uprobe, nothing that is inlined there has begun yet.
        *inlined, own = places[-1:] if name and offset == start else places
        named = [(self._unpacked_frame(start, each.function), each) for each in inlined]
        if len(self._with_places) >= _MOST_PLACES_KEPT:
            self._with_places.clear()
        self._with_places[offset] = b"".join(
            packed(frame._replace(source=place.source[-_LONGEST_NAME:], line=place.line))
            for frame, place in (*named, (function, own))
        )
        return self._with_places[offset]

    def named_rule(self, offset: int) -> NamedRule:
        address = self._address(offset)
        if address < 0:
            return super().named_rule(offset)
        return self._frames_at(offset, address), *self._compact_rule(address)

    def rule(self, offset: int) -> Rule | None:
        if offset not in self._whole_rules:
            address = self._address(offset)
            rule = self._lookup(address, _ALL_REGISTERS)[0] if address >= 0 else None
            if rule is None and self._traced.is_out_of_time:
                return None
            self._whole_rules[offset] = rule
        return self._whole_rules[offset]
