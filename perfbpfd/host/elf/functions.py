"""From a target's pattern to places for breakpoints, such that each call passes exactly one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.base.text import is_glob
from perfbpfd.host.elf.answers import Function, Functions, Needs, Returns
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.matching import Match, Matcher
from perfbpfd.host.elf.spellings import MANGLED, RUST, go_identity
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import PF_X, STT_FUNC, STT_GNU_IFUNC

if TYPE_CHECKING:
    from perfbpfd.host.elf.code import Disassembly
    from perfbpfd.host.elf.exits import ExitFinder, Exits

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{1,16}")
_WITH_OFFSET = re.compile(r"(.+)\+(0x[0-9a-fA-F]{1,8}|\d{1,9})")
# The clones whose arguments the compiler may have moved or dropped, and those that may have lost their result too.
_OTHER_ARGUMENTS, _OTHER_RESULT = re.compile(r"isra|constprop|specialized|arg"), re.compile(r"isra|argelim")
_OPT_IN = "if nothing ever unwinds through it, set `unsafe_returns: true`; if something does, that kills the program"
_LOOPS = "begins with a loop"
_MOST_SUGGESTIONS = 5000


class FunctionFinder:
    """Finds the functions of one binary. Its methods raise ProbeError."""

    def __init__(self, image: Image, symbols: Symbols, path: str) -> None:
        self._image = image
        self._symbols = symbols
        self._path = path
        self._matcher = Matcher(symbols)

    @cached_property
    def _code(self) -> Disassembly:
        """Capstone is slow to import, and a listing or a glob's count needs no code to be read."""
        from perfbpfd.host.elf.code import Disassembly

        return Disassembly(self._image, self._symbols)

    @cached_property
    def _exit_finder(self) -> ExitFinder:
        from perfbpfd.host.elf.exits import ExitFinder

        return ExitFinder(self._image, self._symbols, self._code)

    def names_like(self, glob: str) -> list[str]:
        """The names of the functions that can be probed, as people read them."""
        matches = self._matcher.named(glob) or list(self._matcher.like(glob, as_people_read=True))
        indirect = {match.shown for match in matches if match.symbol.type == STT_GNU_IFUNC}
        return sorted({match.shown for match in matches if not match.is_piece} - indirect)

    def find(self, pattern: str, needs: Needs, most: int) -> Functions:
        """The functions that a pattern stands for. Of a glob's, those that do not meet the needs are left out."""
        if _ADDRESS.fullmatch(pattern):
            return Functions((self._at(pattern, int(pattern, 16), needs),), (), are_named=True)
        if with_offset := _WITH_OFFSET.fullmatch(pattern):
            address = self._only_address(with_offset[1]) + int(with_offset[2], 16 if "x" in with_offset[2] else 10)
            return Functions((self._at(pattern, address, needs),), (), are_named=True)
        matches, are_named = self._matches(pattern)
        groups = self._by_function(matches)
        if len(groups) > most:
            message = f"{pattern} matches {len(groups)} functions in {self._path}; the limit is {most}"
            raise ProbeError(Reason.LIMIT, message, "narrow the glob")
        found: list[Function] = []
        errors = []
        for group in groups:
            try:
                found += self._bodies(group, needs, are_named)
            except ProbeError as error:
                if are_named:
                    raise
                errors.append(error)
        if not found:
            raise errors[0] if errors else self._absent(pattern)
        return Functions(tuple(found), tuple(error.message for error in errors), are_named)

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
        if all(match.is_piece for match in matches):
            raise self._absent(pattern, has_pieces=bool(matches))
        return matches, bool(named)

    def _absent(self, pattern: str, has_pieces: bool = False) -> ProbeError:
        if has_pieces:
            hint = "the compiler has inlined it and kept only a piece; probe a caller"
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
        addresses = {match.symbol.address for match in [each for each in wholes if not each.suffix] or wholes}
        if len(addresses) > 1:
            message = f"{name} is ambiguous: {len(addresses)} functions in {self._path} match it"
            raise ProbeError(Reason.AMBIGUOUS, message, "add its parameters or its version, or give an address")
        return addresses.pop()

    def _at(self, shown: str, address: int, needs: Needs) -> Function:
        """A place that the user has worked out."""
        from perfbpfd.host.elf.code import Undecodable

        symbols = [each for each in self._symbols.at_address.get(address, ()) if ".cold" not in each.name]
        extent = self._symbols.extent_around(address)
        if symbols or (extent and extent[0] == address and address not in self._symbols.at_address):
            # The user has chosen this very body, so even a clone's registers are read.
            symbol = symbols[0] if symbols else ElfSymbol(shown, address, 0, STT_FUNC)
            self._refuse_indirect([Match(shown, symbol.name, each) for each in symbols])
            return self._function(Match(shown, symbol.name, symbol), needs)
        try:
            problem = "" if self._code.is_instruction(address) else "it is in the middle of an instruction"
        except Undecodable as error:
            problem = str(error)
        offset = self._image.offset_of(address, PF_X)
        if problem or not offset:
            message = f"a breakpoint at {shown} could harm {self._path}: {problem or 'that is no code'}"
            raise ProbeError(Reason.UNSAFE, message, "take an address that `objdump -d` shows")
        if needs.returns is not Returns.UNHOOKED:
            raise ProbeError(Reason.MISMATCH, f"{shown} is inside a function, so it has no return", "use `until`")
        warning = f"{shown} is inside a function, so argN is whatever that register holds there"
        warnings = (warning,) if needs.reads_arguments else ()
        is_go = self._symbols.is_go_function(extent[0] if extent else 0)
        return Function(shown, address, offset, is_go, warnings=warnings, is_entry=False)

    def _by_function(self, matches: Iterable[Match]) -> list[list[Match]]:
        """The symbols of each function: its versions, clones, pieces and wrappers."""
        groups = defaultdict(list)
        for match in matches:
            if self._symbols.is_go_function(match.symbol.address):
                identity = go_identity(match.stem)
            elif MANGLED.fullmatch(match.stem) and not RUST.fullmatch(match.stem):
                # A constructor or destructor has up to three variants, which differ in one digit.
                identity = re.sub(r"([CD])[012](?=[EIB])", r"\1", match.stem)
            else:
                identity = match.stem
            groups[identity].append(match)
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

    def _bodies(self, group: Sequence[Match], needs: Needs, is_named: bool) -> list[Function]:
        """One Function for each body that calls of one function enter."""
        self._refuse_indirect(group)
        # Of two symbols for one body the first has the version, if there is one.
        bodies = list({match.symbol.address: match for match in reversed(group) if not match.is_piece}.values())[::-1]
        bodies = [body for body in bodies if self._image.offset_of(body.symbol.address, PF_X)]
        if len(bodies) > 1:
            bodies = [body for body in bodies if not self._only_forwards(body, bodies)] or bodies
        warnings = tuple(self._cautions(group)) if is_named else ()
        looping = (body.shown for body in bodies if is_named and self._begins_with_loop(body.symbol.address))
        warnings += tuple(f"{name} {_LOOPS}, so each turn counts as a call" for name in looping)
        return [self._function(body, needs, warnings) for body in bodies]

    def _begins_with_loop(self, address: int) -> bool:
        """Whether a function jumps back to its first instruction. Go's do, but their probes stand further on."""
        from perfbpfd.host.elf.code import Undecodable

        try:
            return not self._symbols.is_go_function(address) and address in self._code.piece_around(address).labels
        except Undecodable:
            return False

    def _only_forwards(self, body: Match, bodies: Sequence[Match]) -> bool:
        """Whether a body only leads to another of the same function, where its calls will count."""
        from perfbpfd.host.elf.code import Undecodable

        try:
            piece = self._code.piece_around(body.symbol.address)
        except Undecodable:
            return False
        reached = [other for other in bodies if other is not body and other.symbol.address in piece.targets]
        if self._symbols.is_go_function(body.symbol.address):
            return bool(reached) and "go.shape" not in body.stem
        # A function that calls its own clone is recursive, unless it does nothing else.
        is_variant = any((other.stem, other.symbol.version) != (body.stem, body.symbol.version) for other in reached)
        are_clones = any(each.suffix for each in (body, *reached))
        return bool(reached) and (not piece.has_branches if are_clones else is_variant)

    def _cautions(self, group: Sequence[Match]) -> Iterator[str]:
        """Why the count of a function that the user has named may not be that of its calls."""
        first = group[0]
        if any(".part" in match.suffix for match in group):
            yield f"the compiler has split {first.shown}, and calls in which it inlined the first part are not seen"
        stems = {match.stem for match in group}
        for match in group:
            for other in map(self._matcher.stem_of, self._symbols.at_address[match.symbol.address]):
                is_alias = other in stems or match.stem.strip("_") in other or other.strip("_") in match.stem
                if not is_alias and not self._symbols.is_go_function(match.symbol.address):
                    yield f"{first.shown} has the same code as {other}, whose calls count too"
                    return

    def _refuse_unreadable(self, body: Match, needs: Needs) -> None:
        """Raise ProbeError if the body does not have its arguments, its result or its goroutine in the usual places."""
        go = self._symbols.go.get(body.symbol.address)
        wants_registers = needs.reads_arguments or needs.reads_result or needs.returns is not Returns.UNHOOKED
        if wants_registers and self._symbols.is_go_function(body.symbol.address) and (go is None or go.is_assembly):
            cause = "is written in Go's assembly" if go else "was built by a Go before 1.18"
            raise ProbeError(Reason.UNSUPPORTED, f"{body.shown} {cause}, so it can only be counted")
        suffix = "" if body.shown == body.symbol.name else body.suffix
        moved = needs.reads_arguments and _OTHER_ARGUMENTS.search(suffix)
        if moved or (needs.reads_result and _OTHER_RESULT.search(suffix)):
            raise ProbeError(
                Reason.MISMATCH,
                f"{body.shown} has a clone whose {'arguments' if moved else 'result'} the compiler may have changed",
                f"count or time it only; or name {body.symbol.name} to read that clone's registers as they are",
                f"{body.shown}+0 is the original alone, if there is one",
            )

    def _exits(self, body: Match, needs: Needs) -> Exits:
        from perfbpfd.host.elf.exits import Unsafe

        try:
            exits = self._exit_finder.exits(body.symbol.address, needs)
        except Unsafe as error:
            message = f"the returns of {body.shown} cannot be probed safely: {error}"
            remedies = ("count its calls, or time a function that it calls or that calls it",)
            opt_in = (_OPT_IN,) if error.has_opt_in else ()
            raise ProbeError(Reason.UNSAFE, message, *remedies, *opt_in) from None
        if not exits.found and needs.returns is Returns.ALONE:
            raise ProbeError(Reason.MISMATCH, f"{body.shown} never returns")
        return exits

    def _function(self, body: Match, needs: Needs, warnings: tuple[str, ...] = ()) -> Function:
        self._refuse_unreadable(body, needs)
        address, is_go = body.symbol.address, self._symbols.is_go_function(body.symbol.address)
        if is_go:
            address = self._code.after_stack_check(address)
        offset = self._image.offset_of(address, PF_X)
        if not offset:
            raise ProbeError(Reason.UNSAFE, f"{body.shown} is not in the code of {self._path}")
        if needs.returns is Returns.UNHOOKED:
            return Function(body.shown, address, offset, is_go, warnings=warnings)
        if needs.returns is Returns.PAIRED and self._begins_with_loop(address):
            message = f"{body.shown} {_LOOPS}, so a call cannot be told from a turn"
            raise ProbeError(Reason.MISMATCH, message, "probe a function that calls it")
        exits = self._exits(body, needs)
        warnings += tuple(f"{body.shown} {warning}" for warning in exits.warnings)
        return Function(body.shown, address, offset, is_go, tuple(exits.found), exits.are_shared, warnings)
