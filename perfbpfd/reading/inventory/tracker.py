"""The table of loaded programs, kept right by the kernel's records and, after a loss, by a survey."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.reading.inventory.programs import CodeSymbol, Program, describe, images, loaded_programs
from perfbpfd.reading.inventory.records import Change
from perfbpfd.reading.inventory.symbols import SymbolTable

# Told of each load (True) or unload, with its record if there was one.
Report = Callable[[bool, Program, Change | None], None]


class Survey(NamedTuple):
    """The programs that are loaded, by id, and the names of all BPF code."""

    programs: dict[int, Program]
    symbols: SymbolTable


def survey_host(read_kallsyms: Callable[[], bytes]) -> Survey:
    """Ask the kernel about every program. This is slow. Raises OSError or ProbeError."""
    programs = {program.id: program for program in loaded_programs()}
    symbols = SymbolTable()
    subprograms = (each for program in programs.values() for each in program.subprograms)
    for symbol in (*images(Kallsyms(read_kallsyms())), *subprograms):
        symbols.add(symbol)
    return Survey(programs, symbols)


class Tracker:
    """Subscribe to the records before making the survey that it starts from, so that no program is missed."""

    def __init__(self, report: Report, survey: Survey) -> None:
        self._report = report
        self._held: list[Change] = []
        # By thread, the first symbol of the program that it is loading.
        self._loading: dict[int, str] = {}
        # The programs that the last survey found gone, whose records may still come.
        self._found_gone: set[int] = set()
        self.programs, self.symbols = survey

    def catch_up(self, survey: Survey) -> None:
        """Go by a new survey, after records were lost. What came or went unseen is reported now."""
        before = self.programs
        self.programs, self.symbols = survey
        self._loading.clear()
        self._found_gone = before.keys() - self.programs.keys()
        for program_id in sorted(before.keys() ^ self.programs.keys()):
            arrived = program_id in self.programs
            self._report(arrived, (self.programs if arrived else before)[program_id], None)

    def hold(self, changes: Iterable[Change]) -> None:
        """Keep changes for the next `apply`, because a survey is under way."""
        self._held += changes

    def apply(self, changes: Iterable[Change], until: int) -> bool:
        """Apply, in order of time, the changes up to the moment when the reading of the rings began.

        Later ones wait. The rings are read in turn, so an unload could otherwise be seen before its load.
        Returns whether any wait.
        """
        ordered = sorted((*self._held, *changes), key=lambda change: change.time)
        self._held = [change for change in ordered if change.time > until]
        for change in ordered[: len(ordered) - len(self._held)]:
            if change.symbol:
                self._symbol(change, change.symbol)
            elif change.arrives:
                self._load(change)
            elif change.program_id not in self._found_gone:
                program = self.programs.pop(change.program_id, Program(change.program_id, "unknown", "", change.tag))
                for symbol in program.subprograms:
                    self.symbols.remove(symbol.address, change.time)
                self._report(False, program, change)
        return bool(self._held)

    def _symbol(self, change: Change, symbol: CodeSymbol) -> None:
        if not change.arrives:
            self.symbols.remove(symbol.address, change.time)
            return
        self.symbols.add(symbol)
        if symbol.name.startswith("bpf_prog_"):
            self._loading.setdefault(change.tid, symbol.name)

    def _load(self, change: Change) -> None:
        symbol = self._loading.pop(change.tid, "")
        if change.program_id in self.programs or change.program_id in self._found_gone:
            return
        try:
            program = describe(change.program_id)
        except OSError:  # it has gone again; its symbol is bpf_prog_TAG_NAME
            program = Program(change.program_id, "unknown", "".join(symbol.split("_", 3)[3:]), change.tag)
        self.programs[program.id] = program
        for each in program.subprograms:
            self.symbols.add(each)
        self._report(True, program, change)
