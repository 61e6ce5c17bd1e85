"""Telling HotSpot's library from other files, and following each JVM from its start to its end."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.host.maps import Mapping
from perfbpfd.kernel.elf_structs import PF_X
from perfbpfd.kernel.syscalls import MACHINE, Handle
from perfbpfd.reading.stacks.frames import GENERATED, note
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.base import GeneratedCode, Runtime, Stretch
from perfbpfd.reading.stacks.runtimes.hotspot.code_cache import CodeCache
from perfbpfd.reading.stacks.runtimes.hotspot.freeing import COUNTS_OF_CODE, Freeing
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Ended, Memory, Structs, Unreadable
from perfbpfd.reading.stacks.runtimes.hotspot.walk import InDoubt, Walker
from perfbpfd.reading.stacks.sample import Place, StackCopy

_VERSIONS = range(11, 26)
_EXPORTED = "gHotSpotVM"
_HAS_ENDED = "the process ended before its code was read"
_NOT_UNDERSTOOD = "the code at the hit was not understood"
_WAS_REPLACED = "the code may have been replaced since the hit"
_LATE_IN_TABLE = "Abstract_VM_Version::_vm_major_version"
# The JVM loads this class once it has generated its interpreter, and before it runs any Java.
_FIRST_CLASS = re.compile(r"\bObject_klass_knum")


class _Started(NamedTuple):
    """What there is to read of a JVM once it can run Java."""

    freeing: Freeing
    cache: CodeCache
    walker: Walker


class Jvm(GeneratedCode):
    """One process. If its tables cannot be used, its code is like any other that is generated."""

    def __init__(self, memory: Handle | None, variables: dict[str, int], library: range) -> None:
        self._memory = Memory(memory) if memory else None
        self._library = library
        self._variables = variables
        self._started: _Started | None = None
        self._reason = "" if memory else "the process had ended, or its memory is closed to the daemon"
        if MACHINE != "x86_64":
            self._memory, self._reason = None, f"on {MACHINE}, names need -XX:+PreserveFramePointer and a perf map"
        # The address of the pointer to that class, once it is known.
        self._first_class = 0
        self._has_read_for_earlier = False

    @property
    def unnamed(self) -> PackedStack:
        return note("java", self._reason) if self._reason else GENERATED

    def _start(self, memory: Memory) -> None:
        """Begin to read it, if it has got far enough. Raises KeyError if its tables are not as they should be."""
        if not self._first_class:
            # The tables themselves are filled in while the library is loaded.
            structs = Structs(memory, self._variables)
            if not structs.has(_LATE_IN_TABLE):
                return
            self._first_class = structs.place(next(filter(_FIRST_CLASS.search, structs.fields()), ""))
        if not memory.number(self._first_class):
            return
        structs = Structs(memory, self._variables)
        if not structs.has("CodeCache::_heaps") or structs.version not in _VERSIONS:
            raise KeyError
        freeing = Freeing(structs, self._variables)
        cache = CodeCache(structs, freeing)
        self._started, self.addresses = _Started(freeing, cache, Walker(structs, cache, self._library)), cache.addresses

    def look(self) -> None:
        try:
            if self._memory and not self._started:
                self._start(self._memory)
            if self._started and self._started.freeing.has_freed():
                self._started.cache.forget()
        except Ended:
            self._memory, self._reason = None, _HAS_ENDED
        except KeyError:
            self._memory, self._reason = None, f"only versions {_VERSIONS[0]} to {_VERSIONS[-1]} are supported"
        except Exception:  # memory that is damaged, or not yet set up, can raise anything
            pass

    def forget_frames(self) -> None:
        if self._started:
            self._started.cache.forget()

    def walk(self, stack: StackCopy, place: Place) -> Stretch:
        """If the JVM frees anything while it is being read, the walk is made again, with the doubt that this leaves."""
        assert self._started
        freeing, cache, walker = self._started
        reason = _WAS_REPLACED
        try:
            for _ in range(2):
                if freeing.looked_at < max(stack.time, cache.read_at) and freeing.has_freed():
                    cache.forget()
                # A hit from before the JVM freed something may lead to that, which still looks as it did.
                is_earlier = stack.time < freeing.steady_since
                if self._has_read_for_earlier and not is_earlier:
                    cache.forget()
                self._has_read_for_earlier = is_earlier
                stretch = Stretch(note("java", _NOT_UNDERSTOOD), None)
                with contextlib.suppress(IndexError, Unreadable):
                    stretch = walker.walk(stack, place)
                self.learned_at = cache.learned_at
                if cache.read_at < freeing.looked_at or not freeing.has_freed():
                    if stretch.caller is None and is_earlier:
                        return Stretch(stretch.functions + note("java", _WAS_REPLACED), None)
                    return stretch
                cache.forget()
        except InDoubt:
            pass
        except Ended:
            reason = _HAS_ENDED
        except Exception:  # damaged memory can raise anything
            reason = _NOT_UNDERSTOOD
        return Stretch(note("java", reason), None)


class HotSpot(Runtime):
    def __init__(self, variables: dict[str, int]) -> None:
        """`variables` has where each of them lies in memory, from the place of the file's offset 0 among its code."""
        self._variables = variables

    def generated_code(self, mapping: Mapping, open_memory: Callable[[], Handle | None]) -> Jvm:
        origin = mapping.start - mapping.offset
        variables = {name: origin + distance for name, distance in self._variables.items()}
        return Jvm(open_memory(), variables, range(mapping.start, mapping.end))


def recognise(image: Image, symbols: Symbols) -> HotSpot | None:
    if not any(each.name.startswith(_EXPORTED) and each.is_defined for each in symbols.dynamic):
        return None
    code = next(each for each in image.loaded if each.p_flags & PF_X)
    wanted = (each for each in symbols.all if each.name.startswith(_EXPORTED) or each.name in COUNTS_OF_CODE)
    return HotSpot({each.name: each.address - code.p_vaddr + code.p_offset for each in wanted})
