"""From a name or a glob to the symbols of the functions that it stands for."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from perfbpfd.host.elf.spellings import MANGLED, RUST, Spelling, go_identity, spellings, without_spaces
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import STT_GNU_IFUNC

# What compilers add to the name of a whole copy of a function, and to that of a part which the function itself uses.
_CLONES = r"isra|constprop|specialized|argprom|argelim|llvm|lto_priv|localalias|__uniq|cfi|cfi_jt|clone|memprof|\d+"
_SPLIT_OFF = r"cold|part"
_OUTLINED = r"actor|resume|destroy|cleanup|_omp_fn|_omp_cpyfn|omp_outlined\w*|_loopfn|resolver"
_SUFFIX = re.compile(rf"(?<=.)(\.Frame)?\.({_CLONES}|{_SPLIT_OFF}|{_OUTLINED})(\..*)?$")
_OF_CLONE = re.compile(rf"(\.({_CLONES}))*")
_OF_PIECE, _OF_SPLIT_OFF = (re.compile(rf"\.({words})\b") for words in (f"{_SPLIT_OFF}|{_OUTLINED}", _SPLIT_OFF))
# A mangled name has no dots of its own, except in Rust's older scheme, which ends in a hash.
_BEFORE_SUFFIX = re.compile(r"_ZN.*17h[0-9a-f]{16}E|_[ZR][^.]+")
# A star that is part of a name: that of Go's pointer receiver, or of a pointer among C++'s parameters.
_GO_STAR, _POINTER_STAR = re.compile(r"(?<=\()\*(?=\w)"), re.compile(r"(?<=[\w>*])\*(?=\**[,)>])")


def identity_of_name(stem: str) -> str:
    """A constructor or a destructor of C++ has several variants, whose mangled names differ in one digit."""
    is_cxx = MANGLED.fullmatch(stem) and not RUST.fullmatch(stem)
    return re.sub(r"([CD])[0124](?=[EIB])", r"\1", stem) if is_cxx else stem


class Match(NamedTuple):
    """A symbol, under the name by which it was asked for. `stem` is its own name without a compiler's suffix."""

    shown: str
    stem: str
    symbol: ElfSymbol
    # No glob has found it.
    is_named: bool = False

    @property
    def suffix(self) -> str:
        return self.symbol.name[len(self.stem) :]

    @property
    def is_piece(self) -> bool:
        """Whether it is a part of its function, so that running it is no call. An outlined one can be named."""
        return bool(
            (_OF_SPLIT_OFF if self.shown == self.symbol.name and self.is_named else _OF_PIECE).search(self.suffix)
        )

    @property
    def is_understood(self) -> bool:
        """Whether it is known what its suffix means, or the user has asked for just this symbol."""
        return self.is_piece or self.shown == self.symbol.name or bool(_OF_CLONE.fullmatch(self.suffix))


class Matcher:
    """Finds the functions of one binary by name."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.by_stem: dict[str, list[ElfSymbol]] = defaultdict(list)
        for symbol in symbols.functions:
            self.by_stem[self.stem_of(symbol)].append(symbol)

    def stem_of(self, symbol: ElfSymbol) -> str:
        """In Go, a dot parts a package from any name at all."""
        if "." not in symbol.name or self._symbols.is_go_function(symbol.address):
            return symbol.name
        mangled = _BEFORE_SUFFIX.match(symbol.name)
        return mangled[0] if mangled else _SUFFIX.sub("", symbol.name)

    def identity_of(self, symbol: ElfSymbol) -> str:
        """What the versions, clones, pieces and wrappers of one function have in common."""
        stem = self.stem_of(symbol)
        return go_identity(stem) if self._symbols.is_go_function(symbol.address) else identity_of_name(stem)

    @cached_property
    def spellings(self) -> dict[str, Spelling]:
        """By stem. Working them out is slow, and a name that is written as in the file needs none."""
        return spellings(self.by_stem)

    @cached_property
    def _by_form(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for stem, spelling in self.spellings.items():
            for form in spelling.forms:
                found[form].append(stem)
        return dict(found)

    def _all_of(self, stem: str, shown: str) -> list[Match]:
        return [Match(shown, stem, symbol) for symbol in self.by_stem[stem]]

    def named(self, name: str) -> list[Match]:
        """The symbols of the functions that have exactly this name."""
        # Go has a second symbol where its assembly and its compiled code call each other.
        if stems := [each for each in (name, f"{name}.abi0") if each in self.by_stem]:
            return [match for stem in stems for match in self._all_of(stem, name)]
        if "." in name:
            symbols = [each for each in self._symbols.by_name.get(name, ()) if each.is_function]
            if symbols:
                return [Match(name, self.stem_of(symbol), symbol, is_named=True) for symbol in symbols]
        stems = self._by_form.get(without_spaces(name), [])
        return [match for stem in stems for match in self._all_of(stem, self.spellings[stem].shown)]

    def like(self, glob: str, as_people_read: bool = False) -> Iterator[Match]:
        """The symbols that a glob matches. One whose name in the file matches keeps it, unless `as_people_read`."""
        star = _GO_STAR if self._symbols.is_go else _POINTER_STAR
        escaped = star.sub("[*]", without_spaces(glob)).replace("[...]", "[[]...]")
        matches = re.compile(fnmatch.translate(escaped)).match
        for stem, symbols in self.by_stem.items():
            spelling = self.spellings.get(stem)
            if matches(stem):
                yield from self._all_of(stem, spelling.shown if spelling and as_people_read else stem)
            elif spelling and any(map(matches, spelling.forms)):
                yield from self._all_of(stem, spelling.shown)
            else:
                yield from (
                    Match(each.name, stem, each) for each in symbols if each.name != stem and matches(each.name)
                )

    def listed(self, glob: str) -> dict[str, ElfSymbol]:
        """The functions that can be probed, by their names as people read them. Each has its plainest symbol."""
        matches = self.named(glob) or list(self.like(glob, as_people_read=True))
        indirect = {match.shown for match in matches if match.symbol.type == STT_GNU_IFUNC}
        wholes = (match for match in matches if not match.is_piece and match.shown not in indirect)
        return {match.shown: match.symbol for match in sorted(wholes, key=lambda match: -len(match.suffix))}
