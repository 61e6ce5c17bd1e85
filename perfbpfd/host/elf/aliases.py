"""Telling the several names of one function from several functions that a compiler or a linker has folded into one."""

from __future__ import annotations

import itertools
import re
from functools import cached_property

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.matching import Matcher
from perfbpfd.host.elf.spellings import MANGLED, spellings
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import STT_FUNC

_FOLDING_LINKER = re.compile(rb"LLD|mold|[Ww]ild")
_MOST_ALIASES = 64


def _is_inner_name_of(inner: str, name: str) -> bool:
    """Whether a name is another with a reserved prefix, as __libc_malloc is for malloc."""
    return inner.startswith("_") and inner.rstrip("_").endswith("_" + name.strip("_"))


class Aliases:
    """A name counts as an alias only if something shows that its author made it one."""

    def __init__(self, image: Image, symbols: Symbols, matcher: Matcher) -> None:
        self._image = image
        self._symbols = symbols
        self._matcher = matcher
        self._known: dict[int, list[list[str]]] = {}

    @cached_property
    def _linker_never_folds(self) -> bool:
        """GNU ld does not. It alone leaves no mark, which tells something only while the compilers' marks are there."""
        marks = self._image.content(".comment")
        return (
            bool(marks) and not _FOLDING_LINKER.search(marks) and ".note.gnu.gold-version" not in self._image.sections
        )

    @cached_property
    def _is_glibc(self) -> bool:
        """It has hundreds of aliases, and is never linked with folding."""
        return any(
            each.is_defined and each.is_function and each.version.startswith("GLIBC_") for each in self._symbols.dynamic
        )

    def _are_one_function(self, first: ElfSymbol, second: ElfSymbol) -> bool:
        """For two names that are not mangled."""
        names = self._matcher.stem_of(first), self._matcher.stem_of(second)
        if first.is_weak or second.is_weak or _is_inner_name_of(*names) or _is_inner_name_of(*names[::-1]):
            return True
        # A compiler folds only functions that no other file can see, and a version is given to a function's own name.
        are_exported = not (first.is_local or second.is_local)
        has_version_only_once = bool(first.version) != bool(second.version) and (first.is_local or second.is_local)
        return (are_exported and self._linker_never_folds) or has_version_only_once

    def _functions_at(self, address: int) -> list[list[str]]:
        """The functions at an address. Each is a name for people, and then the identities of all its names."""
        # The calls of an indirect function do not go to its symbol. Go's names for one place are only markers.
        symbols = [each for each in self._symbols.at_address.get(address, ()) if each.type == STT_FUNC]
        if self._is_glibc or self._symbols.is_go_function(address):
            return []
        plain = [each for each in symbols if not MANGLED.fullmatch(each.name)][:_MOST_ALIASES]
        functions = {identity: {identity} for identity in map(self._matcher.identity_of, symbols)}
        for pair in itertools.combinations(plain, 2):
            if self._are_one_function(*pair):
                joined = set.union(*(functions[self._matcher.identity_of(each)] for each in pair))
                functions.update(dict.fromkeys(joined, joined))
        names = {self._matcher.identity_of(each): self._matcher.stem_of(each) for each in symbols}
        spelled = (
            {stem: spelling.shown for stem, spelling in spellings(names.values()).items()} if len(names) > 1 else {}
        )
        firsts = (identity for identity, identities in functions.items() if identity == min(identities))
        return [[spelled.get(names[each], names[each]), *sorted(functions[each])] for each in firsts]

    def unrelated(self, symbol: ElfSymbol) -> tuple[tuple[str, ...], ...]:
        """Those of them at a symbol's address that it is no name of."""
        if symbol.address not in self._known:
            self._known[symbol.address] = self._functions_at(symbol.address)
        own = self._matcher.identity_of(symbol)
        return tuple(tuple(names) for names in self._known[symbol.address] if own not in names)
