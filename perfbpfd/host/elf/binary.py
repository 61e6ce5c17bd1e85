"""One executable or library, and the questions that can be put to it."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.elf import limits
from perfbpfd.host.elf.answers import (
    Function,
    Functions,
    Location,
    Members,
    Needs,
    Prototype,
    Prototypes,
    TypeInfo,
    UsdtNote,
)
from perfbpfd.host.elf.debug_files import (
    AskForDebugFiles,
    DebugFile,
    separate_debug_file,
    shared_debug_file,
    stripped_symbols,
)
from perfbpfd.host.elf.dwarf.search import DebugInfo, has_dwarf
from perfbpfd.host.elf.dwarf.types import ProgramTypes
from perfbpfd.host.elf.handover import OpenFile
from perfbpfd.host.elf.hazards import copies_its_code, hazards
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.matching import Matcher
from perfbpfd.host.elf.spellings import spellings
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel import elf_structs as elf

if TYPE_CHECKING:
    from perfbpfd.host.elf.functions import FunctionFinder

# A USDT note begins with three addresses: of the probe, of the section .stapsdt.base, and of the semaphore.
_USDT_ADDRESSES = struct.Struct("<3Q")
_SPARE_SECONDS = 5
_MOST_NOTES = 100_000
# The instructions that do nothing, of which one stands at each USDT probe.
_NOPS = {
    "x86_64": (b"\x90", b"\x0f\x1f", b"\x66\x0f\x1f", b"\x66\x2e\x0f\x1f"),
    "aarch64": (bytes.fromhex("1f2003d5"),),
}


class Binary:
    """What a file has is read when it is first asked for. A damaged one can raise anything."""

    def __init__(self, file: OpenFile, machine: str, ask: AskForDebugFiles) -> None:
        """It takes over the file's descriptor."""
        self._copy = file.copy
        self._ask = ask
        self._image = Image(file.fd)
        if self._image.machine != machine:
            raise ValueError(f"it is for {self._image.machine}")

    @cached_property
    def _separate(self) -> DebugFile | None:
        return separate_debug_file(self._image, self._copy, self._ask)

    @cached_property
    def _symbols(self) -> Symbols:
        return Symbols(self._image, stripped_symbols(self._image, lambda: self._separate))

    @cached_property
    def _debug(self) -> DebugInfo | None:
        """Debug information that is damaged or incomplete counts as none."""
        file = DebugFile(self._image, self._copy) if has_dwarf(self._image) else self._separate
        if file and has_dwarf(file.image):
            with contextlib.suppress(ValueError):
                return DebugInfo(file.image, shared_debug_file(file, self._copy, self._ask))
        return None

    @cached_property
    def _types(self) -> ProgramTypes | None:
        return ProgramTypes(self._debug) if self._debug else None

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self._symbols)

    @cached_property
    def _finder(self) -> FunctionFinder:
        """Capstone is slow to import, and a listing needs no code to be read."""
        from perfbpfd.host.elf.functions import FunctionFinder

        return FunctionFinder(self._image, self._symbols, self._matcher, self._debug, self._copy.path)

    def functions(self, pattern: str, needs: Needs, most: int) -> Functions:
        return self._finder.find(pattern, needs, most)

    def has_function(self, pattern: str) -> bool:
        return self._finder.has(pattern)

    def function_names(self, glob: str) -> list[str]:
        """The names of the functions that can be probed, as people read them."""
        return sorted(self._matcher.listed(glob))

    def prototypes(self, glob: str, most: int) -> Prototypes:
        """Those of the first of these functions."""
        if not (self._debug and self._types):
            return Prototypes({})
        found = {}
        for name, symbol in sorted(self._matcher.listed(glob).items())[:most]:
            if limits.seconds_left() < _SPARE_SECONDS:
                break
            if function := self._debug.source_function_at(symbol.address):
                found[name] = self._types.prototype(function)
        return Prototypes(found)

    def prototype(self, place: Function) -> Prototype | None:
        """With the places of its parameters. None if no debug information has the function."""
        from perfbpfd.host.elf.dwarf.calls import Calls

        if not (self._debug and self._types):
            return None
        return Calls(self._image, self._symbols, self._finder.code, self._debug, self._types).prototype(place)

    def type_named(self, spelling: str) -> TypeInfo | None:
        return self._types.named(spelling) if self._types else None

    def type_of_variable(self, name: str) -> TypeInfo | None:
        symbols = self._named(name)
        return self._types.of_variable(name, symbols[0]) if self._types and symbols else None

    def members(self, struct: int) -> Members:
        return Members(tuple(self._types.members(struct) if self._types else ()))

    def notes(self) -> tuple[UsdtNote, ...]:
        """The sites of its USDT probes. A linker that drops a function may leave its notes, with the address 0."""
        image, notes = self._image, []
        for _, content in zip(range(_MOST_NOTES), image.notes(".note.stapsdt"), strict=False):
            address, base, semaphore = _USDT_ADDRESSES.unpack_from(content)
            provider, name, arguments, *_ = content[_USDT_ADDRESSES.size :].decode(errors="replace").split("\0")
            # Prelinking moves the sections but not the addresses in the notes.
            has_base = base and ".stapsdt.base" in image.sections
            shift = image.sections[".stapsdt.base"].header.sh_addr - base if has_base else 0
            offset = image.offset_of(address + shift, elf.PF_X) if address else 0
            if offset and image.read(address + shift, 4).startswith(_NOPS[image.machine]):
                semaphore_offset = image.offset_of(semaphore + shift, elf.PF_W) if semaphore else 0
                is_shadowed = bool(semaphore_offset) and image.is_writable_twice(semaphore_offset)
                found = UsdtNote(provider, name, address + shift, offset, semaphore_offset, arguments, is_shadowed)
                notes.append(found)
        unfit = list(hazards(image, self._symbols)) if notes else []
        return tuple(
            replace(
                note,
                hazard=next((why for span, why in unfit if note.address in span), ""),
                waits_for_start=copies_its_code(image),
            )
            for note in notes
        )

    def _named(self, name: str) -> list[ElfSymbol]:
        by_name = self._symbols.by_name
        if name in by_name or "::" not in name:
            return by_name.get(name, [])
        variables = (each for each, symbols in by_name.items() if not symbols[0].is_function)
        stems = (stem for stem, spelling in spellings(variables).items() if name in spelling.forms)
        return [symbol for stem in stems for symbol in by_name[stem]]

    def location(self, name: str) -> Location | None:
        """Where a symbol is, or None if there is no such symbol or more than one."""
        places = {(symbol.address, symbol.type == elf.STT_TLS) for symbol in self._named(name)}
        if len(places) != 1:
            return None
        [(number, is_thread_local)] = places
        return Location(self._image.thread_offset(number) if is_thread_local else number, is_thread_local)

    def variable(self, name: str) -> int | None:
        """The address of a variable, or None if nothing has this name."""
        symbols = self._named(name)
        if not symbols:
            return None
        if len({symbol.address for symbol in symbols}) > 1:
            problem = "several symbols have that name"
        elif symbols[0].type != elf.STT_OBJECT:
            problem = "it is a function, or each thread has its own"
        elif self._image.is_library and not all(symbol.is_local for symbol in symbols):
            problem = "a library exports it, so a program may be using a copy of its own"
        else:
            return symbols[0].address
        raise ProbeError(Reason.UNSUPPORTED, f"global({name}) cannot be read: {problem}")
