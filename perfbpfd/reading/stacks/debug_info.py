"""What stacks gain from a binary's DWARF: the rules in .debug_frame, inlined calls, and lines."""

from __future__ import annotations

import contextlib
import functools

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import libdw
from perfbpfd.host.elf.debug_files import (
    AskForDebugFiles,
    DebugFile,
    separate_debug_file,
    shared_debug_file,
    stripped_symbols,
)
from perfbpfd.host.elf.dwarf import sources
from perfbpfd.host.elf.dwarf.search import has_dwarf
from perfbpfd.host.elf.dwarf.sections import DebugSections, size_in_memory
from perfbpfd.host.elf.dwarf.sources import Place, Sources
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.libdw import Rules
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.reading.stacks.allowances import MemoryAllowance, MemoryPool, TimeAllowance

_LARGEST_DWARF = 32 << 20
_POOL = MemoryPool(most=128 << 20, most_of_file=64 << 20)
_FRAME_SECTION = ("frame",)


class DebugInfo:
    """It starts empty, and stays so where the DWARF is damaged or too large. It keeps no file open."""

    def __init__(self) -> None:
        self.rules: Rules | None = None
        self._sources: Sources | None = None
        self._memory, self._time = MemoryAllowance(_POOL), TimeAllowance()

    def _has_room_for(self, size: int) -> bool:
        return 0 < size <= _LARGEST_DWARF and self._memory.reserve(size)

    def read_rules(self, image: Image) -> None:
        """Take those of a file's .debug_frame, if it has one."""
        if self._has_room_for(size_in_memory(image, _FRAME_SECTION)):
            with contextlib.suppress(ValueError):
                sections = DebugSections(image, _FRAME_SECTION)
                rules = Rules(libdw.library().dwarf_getcfi(sections.handle), sections)
                # The rules of a function that the linker has dropped are left at address 0, and may reach real code.
                first_code = min(span.start for span in image.code_sections.values())
                self.rules = None if first_code and rules.at(first_code - 1, ()) else rules

    def read_sources(self, image: Image, shared: Image | None) -> None:
        """Raises ValueError."""
        if self._has_room_for(sum(size_in_memory(each, sources.SECTIONS) for each in (image, shared) if each)):
            shared_sections = DebugSections(shared, sources.SECTIONS) if shared else None
            self._sources = Sources(DebugSections(image, sources.SECTIONS), shared_sections, self._memory.reserve)

    def places_at(self, address: int) -> list[Place]:
        """From the innermost inlined call to the function that has the code, or none."""
        if self._sources is None or self._time.is_used_up:
            return []
        try:
            with self._time.spending():
                return self._sources.places_at(address)
        except (ValueError, MemoryError):
            self._sources = None
            return []


def symbols_and_debug_info(image: Image, copy: Copy, ask: AskForDebugFiles) -> tuple[Symbols, DebugInfo]:
    """Those of a binary, from itself and from its debug file."""
    separate = functools.cache(functools.partial(separate_debug_file, image, copy, ask))
    symbols, info = Symbols(image, stripped_symbols(image, separate)), DebugInfo()
    debug = DebugFile(image, copy) if has_dwarf(image) else separate()
    # Go has a table of its own in place of rules.
    if not symbols.go:
        info.read_rules(debug.image if debug and ".debug_frame" not in image.sections else image)
    if debug and has_dwarf(debug.image):
        with contextlib.suppress(ValueError):
            info.read_sources(debug.image, shared_debug_file(debug, copy, ask))
    return symbols, info
