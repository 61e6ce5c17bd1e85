"""`usdt`: a static probe in an executable or a library. The kernel raises its semaphore."""

from __future__ import annotations

import fnmatch
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import Binary, UsdtNote
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.sources.base import Matches, Site
from perfbpfd.sources.calls import instruction_pointer
from perfbpfd.sources.uprobe import PATH, FileSource, distance_to_variable, file_point
from perfbpfd.sources.usdt_arguments import Argument, split_arguments


class Usdt(FileSource):
    name = "usdt"
    help = "A static probe in an executable or a library"
    form = "/absolute/path:provider:name"
    pattern = PATH + r"(:[^:\s]{1,200}){2}"
    terms = frozenset({"argN", "ip"})
    colons = 2

    def find(self, target: str, facts: Facts, at_return: bool) -> Matches:
        path = self.path(target)
        pattern = target[len(path) + 1 :]
        registers = CONVENTIONS[facts.machine]

        def site(copy: Copy, binary: Binary, note: UsdtNote) -> Site:
            arguments = split_arguments(note.arguments)
            return Site(
                f"{note.provider}:{note.name}",
                file_point(copy, note.offset, semaphore=note.semaphore),
                positional=tuple(Argument(text, note, binary, registers).read for text in arguments),
                terms={"ip": instruction_pointer(registers)},
                distance_to=partial(distance_to_variable, binary, note.offset),
                signature=f"{note.provider}:{note.name}({', '.join(arguments)})",
            )

        def find(copy: Copy, binary: Binary) -> list[Site]:
            names = [f"{note.provider}:{note.name}" for note in binary.notes]
            notes = [note for note, name in zip(binary.notes, names, strict=True) if fnmatch.fnmatchcase(name, pattern)]
            if not notes:
                raise ProbeError(Reason.ABSENT, f"no USDT probe {pattern} in {path}", suggest(pattern, names))
            return [site(copy, binary, note) for note in notes]

        return self.in_copies(target, facts, find)


SOURCES = [Usdt()]
