"""From a target's pattern to the functions that it stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.base.text import is_glob
from perfbpfd.host.elf.aliases import Aliases
from perfbpfd.host.elf.answers import Function, Functions, Needs
from perfbpfd.host.elf.bodies import Bodies
from perfbpfd.host.elf.code import Disassembly
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.function_tables import FunctionTables
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.inlined_calls import InlinedCalls
from perfbpfd.host.elf.matching import Match, Matcher
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import STT_FUNC, STT_GNU_IFUNC

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{1,16}")
_WITH_OFFSET = re.compile(r"(.+)\+(0x[0-9a-fA-F]{1,8}|\d{1,9})")
_IN_TABLE = re.compile(r"(.+)\(\)\[(\d{1,4})\]")
_MOST_SUGGESTIONS = 5000


class FunctionFinder:
    """Finds the functions of one binary. Its methods raise ProbeError."""

    def __init__(self, image: Image, symbols: Symbols, matcher: Matcher, debug: DebugInfo | None, path: str) -> None:
        self._symbols = symbols
        self._matcher = matcher
        self._path = path
        self.code = Disassembly(image, symbols)
        self._tables = FunctionTables(image, symbols, self.code)
        aliases = Aliases(image, symbols, matcher)
        self._bodies = Bodies(image, symbols, matcher, self.code, aliases, debug)
        self._inlined = InlinedCalls(debug, self.code, symbols, aliases, self._bodies) if debug else None

    def find(self, pattern: str, needs: Needs, most: int) -> Functions:
        """The functions that a pattern stands for. Of a glob's, those that do not meet the needs are left out."""
        if _ADDRESS.fullmatch(pattern):
            return self._at(pattern, int(pattern, 16), needs)
        if with_offset := _WITH_OFFSET.fullmatch(pattern):
            distance = int(with_offset[2], 16 if "x" in with_offset[2] else 10)
            return self._at(pattern, self._only_address(with_offset[1]) + distance, needs)
        if in_table := _IN_TABLE.fullmatch(pattern):
            return self._in_table(pattern, in_table[1], int(in_table[2]), needs)
        matches, are_named = self._matches(pattern)
        groups = self._by_function(matches)
        if len(groups) > most:
            message = f"{pattern} matches {len(groups)} functions in {self._path}; the limit is {most}"
            raise ProbeError(Reason.LIMIT, message, "narrow the glob")
        found: list[Function] = []
        skipped: list[str] = []
        errors = []
        for group in groups:
            try:
                function = self._function(group, needs, are_named)
            except ProbeError as error:
                if are_named:
                    raise
                errors.append(error)
            else:
                found += function.found
                skipped += function.skipped
        # Of an overload, an instance of a template or a whole function, only inlined copies may be left.
        if self._inlined and "@" not in pattern and (not matches or (are_named and matches[0].stem != pattern)):
            others = self._inlined.of_path(pattern, needs, {each.inlined_copy for each in found})
            found += others.found
            skipped += (each for each in others.skipped if each not in skipped)
            are_named = are_named or not matches
        if not found:
            raise errors[0] if errors else self._absent(pattern, skipped)
        left_out = (*(f"a function ({error.message})" for error in errors), *(f"some calls ({why})" for why in skipped))
        return Functions(tuple(found), left_out, are_named)

    def has(self, pattern: str) -> bool:
        """Whether the file has the function that a pattern names, or on which its offset or its table depends."""
        if _ADDRESS.fullmatch(pattern):
            return True
        name = found[1] if (found := _WITH_OFFSET.fullmatch(pattern) or _IN_TABLE.fullmatch(pattern)) else pattern
        try:
            return bool(self._matches(name)[0] or (self._inlined and self._inlined.of_path(name, Needs(), set()).found))
        except ProbeError as error:
            # Any other error is about a function that is there.
            return error.reason is not Reason.ABSENT

    def _function(self, group: Sequence[Match], needs: Needs, is_named: bool) -> Functions:
        """The places of one function, in its bodies and in its inlined copies."""
        self._refuse_indirect(group)
        bodies, copies = self._bodies.of_function(group, needs), Functions((), (), is_named)
        # Whoever names a clone or a part wants no other.
        if self._inlined and not any(match.suffix and match.shown == match.symbol.name for match in group):
            copies = self._inlined.of_function(group, needs, is_named)
        unseen = self._bodies.unseen_calls(group, has_inlined_copies=bool(copies.found or copies.skipped))
        return Functions((*bodies, *copies.found), (*copies.skipped, *unseen), is_named)

    def _matches(self, pattern: str) -> tuple[list[Match], bool]:
        """The symbols that a pattern matches, and whether it names them. An exact name wins over a glob."""
        name, has_version, version = pattern.partition("@")
        named = self._matcher.named(name)
        matches = named or (list(self._matcher.like(name)) if is_glob(name) else [])
        if has_version:
            versions = sorted({match.symbol.version for match in matches} - {""})
            matches = [match for match in matches if match.symbol.version == version.lstrip("@")]
            if named and not matches:
                hint = f"its versions are: {', '.join(versions)}" if versions else "it has no versions"
                raise ProbeError(Reason.ABSENT, f"no function {pattern} in {self._path}", hint)
        return matches, bool(named)

    def _absent(self, pattern: str, skipped: Sequence[str] = ()) -> ProbeError:
        if skipped:
            hint = f"the compiler has inlined it: {skipped[0]}; probe a caller"
        else:
            spelled = (spelling.shown.partition("(")[0] for spelling in self._matcher.spellings.values())
            alike = [name for name in (*self._matcher.by_stem, *spelled) if name.startswith(pattern[:2])]
            cause = (
                "the file is stripped; install its debug symbols" if self._symbols.is_stripped else "it may be inlined"
            )
            hint = suggest(pattern, alike[:_MOST_SUGGESTIONS]) or cause
        return ProbeError(Reason.ABSENT, f"no function {pattern} in {self._path}", hint)

    def _only_address(self, name: str) -> int:
        """Where the one function of this name begins. Its clones are left out."""
        matches, _ = self._matches(name)
        self._refuse_indirect(matches)
        wholes = [match for match in matches if not match.is_piece]
        if not wholes:
            raise self._absent(name)
        addresses = {match.symbol.address for match in [each for each in wholes if not each.suffix] or wholes}
        if len(addresses) > 1:
            message = f"{name} is ambiguous: {len(addresses)} functions in {self._path} match it"
            raise ProbeError(Reason.AMBIGUOUS, message, "add its parameters or its version, or give an address")
        return addresses.pop()

    def _at(self, shown: str, address: int, needs: Needs) -> Functions:
        """A place that the user has worked out."""
        symbols = [each for each in self._symbols.at_address.get(address, ()) if ".cold" not in each.name]
        extent = self._symbols.extent_around(address)
        if not symbols and not (extent and extent[0] == address and address not in self._symbols.at_address):
            return Functions((self._bodies.inner_place(shown, address, needs),), (), are_named=True)
        # The user has chosen this very body, so even a clone's registers are read.
        symbol = symbols[0] if symbols else ElfSymbol(shown, address, 0, STT_FUNC)
        self._refuse_indirect([Match(shown, symbol.name, each) for each in symbols])
        body = Match(shown, symbol.name, symbol)
        return Functions(tuple(self._bodies.places_in(body, needs)), (), are_named=True)

    def _in_table(self, shown: str, getter: str, position: int, needs: Needs) -> Functions:
        """The function at a word of the table that another returns."""
        address = self._tables.function_at(shown, self._only_address(getter), position)
        [symbol, *_] = self._symbols.at_address.get(address) or [ElfSymbol(shown, address, 0, STT_FUNC)]
        return Functions(tuple(self._bodies.of_function([Match(shown, symbol.name, symbol)], needs)), (), True)

    def _by_function(self, matches: Iterable[Match]) -> list[list[Match]]:
        """The symbols of each function: its versions, clones, pieces and wrappers."""
        groups = defaultdict(list)
        for match in matches:
            groups[self._matcher.identity_of(match.symbol)].append(match)
        return list(groups.values())

    def _refuse_indirect(self, matches: Sequence[Match]) -> None:
        for match in matches:
            if match.symbol.type == STT_GNU_IFUNC:
                plain = [
                    each.symbol.version for each in matches if each.symbol.type == STT_FUNC and each.symbol.version
                ]
                raise ProbeError(
                    Reason.UNTRACEABLE,
                    f"{match.shown} is an indirect function: its symbol only chooses the code that runs",
                    "probe the implementation that this CPU uses",
                    *(
                        f"{match.shown}@{version} serves only programs that were linked with it"
                        for version in plain[:1]
                    ),
                )
