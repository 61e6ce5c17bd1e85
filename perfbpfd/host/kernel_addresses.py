"""The kernel function at an address.

A module's memory goes to the next module as soon as it is free, and so does that of its init functions. A hit has
no exact time, so its address gets a name only if one function alone can have been there. Some code is in no
reading of kallsyms, and may have been wherever modules have come or gone: a module that came and went between two
readings, and init functions while nothing is traced.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import mmap
import time
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from perfbpfd.host.kallsyms import CODE_KINDS, KernelSymbol, line_start

# For so long after code is found to have gone, hits that are named may still be from before that.
SECONDS_OF_DOUBT = 2
_ADDRESS_DIGITS = 16
# kallsyms has no sizes. No function is this long, so an address further from a symbol belongs to something else.
_LONGEST_FUNCTION = 1 << 17
_MOST_REMEMBERED = 1 << 14
_MOST_FORMER = 256
# More than the longest line.
_BLOCK_BYTES = 2048

# Lines of kallsyms, by the name of their module.
_Lines = dict[str, list[bytes]]


class _SortedLines:
    """Lines of kallsyms in the order of their addresses. An index leads to the block in which to look for one."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._starts = [line_start(text, position) for position in range(0, len(text), _BLOCK_BYTES)]
        self._first_addresses = [text[start : start + _ADDRESS_DIGITS] for start in self._starts]
        self._starts.append(len(text))
        self._last_address = text[line_start(text, len(text) - 1) :][:_ADDRESS_DIGITS]

    def at_or_below(self, wanted: bytes) -> bytes:
        """The last address that is not above one, or nothing. Both are in the digits of the text."""
        if wanted >= self._last_address:
            return self._last_address
        block = bisect.bisect_right(self._first_addresses, wanted) - 1
        if block < 0:
            return b""
        lines = self.text[self._starts[block] : self._starts[block + 1] - 1].split(b"\n")
        # In a line, a space follows the address.
        return lines[bisect.bisect(lines, wanted + b"!") - 1][:_ADDRESS_DIGITS]

    def first_at(self, address: bytes) -> KernelSymbol:
        """Of several names for an address that is in the text, the kernel prints the first."""
        earlier_block = max(bisect.bisect_left(self._first_addresses, address) - 1, 0)
        start = self.text.find(address + b" ", self._starts[earlier_block])
        return KernelSymbol.parse(self.text[start : self.text.find(b"\n", start)])


class _Former(NamedTuple):
    """Code that has gone: a module, or the init functions of one."""

    lines: _SortedLines
    span: range
    is_init: bool
    # A hit that is named up to this monotonic time, in nanoseconds, may have been in it.
    until: int


class _Unlisted(NamedTuple):
    """Code that has gone, and that no reading has shown. It may have been at any address but those of `steady`."""

    # The module whose init functions it is. None if it is a whole module.
    init_of: str | None
    # The modules that were in their places before it came, and have not been loaded again since.
    steady: Set[str]
    # As in _Former.
    until: int

    def may_be_under(self, module: str, may_be_init: bool) -> bool:
        """Whether a hit at an address of this module may have been in this code."""
        return module not in self.steady and module != self.init_of and (may_be_init or self.init_of is None)


class Loads(NamedTuple):
    """What uevents have told since the last reading: the name of a module for each time that one was loaded."""

    modules: Sequence[str] = ()
    has_lost_any: bool = False


_NO_LOADS = Loads()


class AddressTable:
    """The symbols of one reading of kallsyms, and the code that has gone since the `earlier` ones."""

    def __init__(self, text: bytes, earlier: AddressTable | None = None, loads: Loads = _NO_LOADS) -> None:
        # The kernel's own symbols come first and in order. Those of modules, which have a tab, are not in order.
        first_tab = text.find(b"\t")
        modules_start = line_start(text, first_tab) if first_tab >= 0 else len(text)
        modules, inits = _by_module(text[modules_start:].splitlines(keepends=True))
        self._parts = _SortedLines(text[:modules_start]), _sorted_lines(itertools.chain(*modules.values()))
        self._spans = {module: _span(lines) for module, lines in modules.items()}
        self._inits = {module: hash(tuple(lines)) for module, lines in inits.items()}
        self._former: list[_Former] = []
        self._unlisted: list[_Unlisted] = []
        # The modules that a reading has shown before their uevent came, which is after their init function.
        self._unannounced: Set[str] = frozenset()
        if earlier:
            self._follow(earlier, modules, inits, loads)
        # Gives the function at an address in this reading. It has no reference to this table, so
        # that a table is freed as soon as it is replaced.
        self.present = functools.lru_cache(_MOST_REMEMBERED)(functools.partial(_present, self._parts, self._spans))

    def _follow(self, earlier: AddressTable, modules: _Lines, inits: _Lines, loads: Loads) -> None:
        """Work out what has gone since the earlier reading. New init functions have gone, or soon will."""
        until = time.monotonic_ns() + SECONDS_OF_DOUBT * 10**9
        before: _Lines = {}
        for line in earlier._parts[1].text.splitlines(keepends=True):
            before.setdefault(_module_of(line), []).append(line)
        unchanged = {module for module, lines in before.items() if lines == sorted(modules.get(module, ()))}
        new_inits = {module for module in inits if self._inits[module] != earlier._inits.get(module)}

        gone = [(lines, False) for module, lines in before.items() if module not in unchanged]
        gone += [(inits[module], True) for module in sorted(new_inits)]
        former = (_Former(_sorted_lines(lines), _span(lines), is_init, until) for lines, is_init in gone)
        self._former = [*earlier._former, *(each for each in former if each.span)][-_MOST_FORMER:]

        # A module that is loaded again often gets its old place, so only its uevent tells.
        announced, with_code = Counter(loads.modules), {module for module, span in self._spans.items() if span}
        steady = unchanged - (announced.keys() - earlier._unannounced)
        arrived = with_code - steady
        shown = arrived | earlier._unannounced
        self._unannounced = (shown & with_code) - announced.keys()

        unlisted = [each._replace(steady=each.steady - arrived) for each in earlier._unlisted]
        unlisted += (_Unlisted(module, steady, until) for module in sorted(arrived - new_inits))
        if loads.has_lost_any or announced - Counter(shown):
            unlisted.append(_Unlisted(None, steady, until))
        self._unlisted = unlisted[-_MOST_FORMER:]

    def _may_be_unlisted(self, module: str, when: int, may_be_init: bool) -> bool:
        """Whether a hit at an address of this module may have been in code that no reading has shown."""
        return any(when <= each.until and each.may_be_under(module, may_be_init) for each in self._unlisted)

    def function(self, address: int, when: int | None = None, may_be_init: bool = True) -> KernelSymbol | None:
        """The only function that a hit can have met at an address. None if there are several, or none.

        `when` is the hit's monotonic time in nanoseconds, or a moment soon after it; by default, now.
        """
        found = self.present(address)
        if found and not found.module:
            return found
        when, is_listed_init = time.monotonic_ns() if when is None else when, False
        for former in self._former:
            is_possible = when <= former.until and address in former.span and (may_be_init or not former.is_init)
            if is_possible and (rival := _function([former.lines], address)):
                if found and found.name != rival.name:
                    return None
                found, is_listed_init = rival, former.is_init
        # While the kernel lists init functions, a module with none in the list has none.
        if found and self._may_be_unlisted(found.module, when, may_be_init and not is_listed_init):
            return None
        return found

    def nearest(self, address: int, when: int | None = None) -> KernelSymbol | None:
        """As `function`; or else the variable that begins at an address, or the generated code that is there."""
        when = time.monotonic_ns() if when is None else when
        if function := self.function(address, when):
            return function
        other = _nearest(self._parts, address)
        if other is None or other.is_function:
            return None
        if address - other.address >= (_LONGEST_FUNCTION if other.kind in CODE_KINDS else 1):
            return None
        # Only the functions of a module that has gone are kept, so any variable may be in the place of its own.
        has_any_gone = any(when <= each.until and not each.is_init for each in self._former)
        is_in_doubt = has_any_gone or self._may_be_unlisted(other.module, when, may_be_init=True)
        return None if other.module and is_in_doubt else other


def _module_of(line: bytes) -> str:
    return line.rpartition(b"\t")[2].strip(b"[]\n").decode(errors="replace")


def _sorted_lines(lines: Iterable[bytes]) -> _SortedLines:
    return _SortedLines(b"".join(sorted(lines)))


def _by_module(lines: Iterable[bytes]) -> tuple[_Lines, _Lines]:
    """The modules' own lines, and those of their init functions.

    If a module is loaded while anything is traced, ftrace goes on listing its init functions. They come after all
    modules, so they are the second run of lines with that module's name.
    """
    own: _Lines = {}
    inits: _Lines = {}
    for ending, run in itertools.groupby(lines, lambda line: line.rpartition(b"\t")[2]):
        module = _module_of(ending)
        (inits if module in own else own).setdefault(module, []).extend(run)
    return own, inits


def _span(lines: Iterable[bytes]) -> range:
    """The addresses from the first function to the end of the page in which the last begins."""
    functions = [line for line in lines if chr(line[_ADDRESS_DIGITS + 1]) in CODE_KINDS]
    if not functions:
        return range(0)
    first, last = KernelSymbol.parse(min(functions)), KernelSymbol.parse(max(functions))
    return range(first.address, (last.address | (mmap.PAGESIZE - 1)) + 1) if first.is_function else range(0)


def _nearest(parts: Sequence[_SortedLines], address: int) -> KernelSymbol | None:
    wanted = b"%016x" % address
    candidates = [part.at_or_below(wanted) for part in parts]
    nearest = max(candidates)
    return parts[candidates.index(nearest)].first_at(nearest) if nearest.strip(b"0") else None


def _function(parts: Sequence[_SortedLines], address: int) -> KernelSymbol | None:
    nearest = _nearest(parts, address)
    if nearest is None or not nearest.is_function:
        return None
    return nearest if address - nearest.address < _LONGEST_FUNCTION else None


def _present(parts: Sequence[_SortedLines], spans: dict[str, range], address: int) -> KernelSymbol | None:
    """The function that is at an address in this reading."""
    found = _function(parts, address)
    return found if found and (not found.module or address in spans.get(found.module, ())) else None
