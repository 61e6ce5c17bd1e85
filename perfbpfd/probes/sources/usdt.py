"""`usdt`: a static probe in an executable or a library. The kernel raises its semaphore."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import UsdtNote
from perfbpfd.host.elf.client import Binary
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.sources.base import Matches, Site, Wanted, check_site_count
from perfbpfd.probes.sources.calls import instruction_pointer
from perfbpfd.probes.sources.files import FILE, FileSource, distance_to_variable, file_point
from perfbpfd.probes.sources.program_types import ProgramTypes
from perfbpfd.probes.sources.usdt_arguments import Argument, is_in_memory, split_arguments, type_name

# The names of the USDT probes at each offset. A linker that folds functions can put several at one.
_NamesAt = dict[int, set[str]]
# Ends a target whose file, or the probe in that, need not be there.
_IF_PRESENT = " if present"


def _name(note: UsdtNote) -> str:
    return f"{note.provider}:{note.name}"


def _signature(note: UsdtNote) -> str:
    arguments = (f"{type_name(text)} arg{number}" for number, text in enumerate(split_arguments(note.arguments)))
    return f"{_name(note)}({', '.join(arguments)})"


def _notes_like(binary: Binary, pattern: str) -> list[UsdtNote]:
    return [note for note in binary.notes() if fnmatch.fnmatchcase(_name(note), pattern)]


def _refuse_if_unfit(note: UsdtNote, wanted: Wanted) -> None:
    if note.hazard:
        raise ProbeError(Reason.UNSAFE, f"{_name(note)} cannot be probed safely: {note.hazard}")
    if note.has_shadowed_semaphore and not wanted.is_scoped:
        raise ProbeError(
            Reason.UNSUPPORTED,
            f"{_name(note)} would count 0 in processes that start later: two segments share the page of its semaphore, "
            "and the kernel raises it in the wrong one",
            "add `only`, which hooks processes that run already; or link with -z separate-loadable-segments",
        )


class Usdt(FileSource):
    name = "usdt"
    help = "A static probe in an executable or a library"
    form = "/absolute/path:provider:name"
    pattern = FILE + rf"((:[^:\s]{{1,200}}){{2}}|:\*)({_IF_PRESENT})?"
    terms = frozenset({"argN", "ip"})

    def split(self, target: str) -> tuple[str, str]:
        location, *names = target.rsplit(":", min(target.count(":"), 2))
        return location, ":".join(names)

    def listed(self, binary: Binary, pattern: str, most: int | None) -> dict[str, str]:
        return {_name(note): _signature(note) for note in _notes_like(binary, pattern)}

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        location, written = self.split(target)
        pattern, is_optional = written.removesuffix(_IF_PRESENT), written.endswith(_IF_PRESENT)
        if is_optional and not facts.copies(location):
            return Matches(absent=[pattern], may_come=True)
        registers = CONVENTIONS[facts.machine]

        def site(copy: Copy, binary: Binary, note: UsdtNote, in_memory: set[int], names_at: _NamesAt) -> Site:
            _refuse_if_unfit(note, wanted)
            arguments = enumerate(split_arguments(note.arguments))
            return Site(
                _name(note),
                replace(file_point(copy, note.offset, semaphore=note.semaphore), waits_for_start=note.waits_for_start),
                positional=tuple(Argument(text, note, binary, registers, n in in_memory).read for n, text in arguments),
                terms={"ip": instruction_pointer(registers)},
                distance_to=partial(distance_to_variable, binary, note.address),
                program_types=ProgramTypes(binary),
                signature=_signature(note),
                own_name=_name(note),
                shared_with=tuple((name,) for name in sorted(names_at[note.offset] - {_name(note)})),
            )

        def find(copy: Copy, binary: Binary) -> Matches:
            notes = _notes_like(binary, pattern)
            if not notes and is_optional:
                return Matches(absent=[pattern])
            if not notes:
                hint = suggest(pattern, map(_name, binary.notes()))
                raise ProbeError(Reason.ABSENT, f"no USDT probe {pattern} in {location}", hint)
            check_site_count(target, len(notes))
            arguments = (each for note in notes for each in enumerate(split_arguments(note.arguments)))
            in_memory = {position for position, text in arguments if is_in_memory(text)}
            names_at: _NamesAt = defaultdict(set)
            for note in binary.notes():
                names_at[note.offset].add(_name(note))
            return Matches([site(copy, binary, note, in_memory, names_at) for note in notes])

        return replace(self.in_copies(target, facts, find), may_come=is_optional)


SOURCES = [Usdt()]
