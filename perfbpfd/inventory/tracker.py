"""The table of loaded programs, kept right by the kernel's records and, after a loss, by a walk."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from perfbpfd.inventory.programs import CodeSymbol, Program, describe, images, loaded_programs
from perfbpfd.inventory.records import Change
from perfbpfd.inventory.symbols import SymbolTable

# Told of each load (True) or unload, with its record if there was one.
Report = Callable[[bool, Program, Change | None], None]


class Tracker:
    """Subscribe before making one: it walks what is loaded already."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._held: list[Change] = []
        # By thread, the first symbol of the program that it is loading.
        self._loading: dict[int, str] = {}
        self._walked_out: set[int] = set()
        self.programs = {program.id: program for program in loaded_programs()}
        self.symbols = self._all_symbols()

    def _all_symbols(self) -> SymbolTable:
        table = SymbolTable()
        for symbol in (
            *images(),
            *(each for program in self.programs.values() for each in program.subprograms),
        ):
            table.add(symbol)
        return table

    def walk(self) -> None:
        """What came or went unseen is reported now."""
        before, self.programs = self.programs, {program.id: program for program in loaded_programs()}
        self.symbols = self._all_symbols()
        self._loading.clear()
        self._walked_out = before.keys() - self.programs.keys()
        for program_id in sorted(before.keys() ^ self.programs.keys()):
            arrived = program_id in self.programs
            self._report(arrived, (self.programs if arrived else before)[program_id], None)

    def apply(self, changes: Iterable[Change], until: int | None = None) -> bool:
        """Apply, in order of time, the changes up to the moment when the reading of the rings began.

        Later ones wait, as the rings are read in turn: an unload could else be seen before its load.
        Returns whether any wait.
        """
        until = until or time.monotonic_ns()
        ordered = sorted((*self._held, *changes), key=lambda change: change.time)
        self._held = [change for change in ordered if change.time > until]
        for change in ordered[: len(ordered) - len(self._held)]:
            if change.symbol:
                self._symbol(change, change.symbol)
            elif change.arrives:
                self._load(change)
            elif change.program_id not in self._walked_out:
                program = self.programs.pop(change.program_id, Program(change.program_id, "unknown", "", change.tag))
                for symbol in program.subprograms:
                    self.symbols.remove(symbol.address)
                self._report(False, program, change)
        return bool(self._held)

    def _symbol(self, change: Change, symbol: CodeSymbol) -> None:
        if not change.arrives:
            self.symbols.remove(symbol.address)
            return
        self.symbols.add(symbol)
        if symbol.name.startswith("bpf_prog_"):
            self._loading.setdefault(change.tid, symbol.name)

    def _load(self, change: Change) -> None:
        symbol = self._loading.pop(change.tid, "")
        if change.program_id in self.programs or change.program_id in self._walked_out:
            return
        try:
            program = describe(change.program_id)
        except OSError:  # it has gone again; its symbol is bpf_prog_TAG_NAME
            program = Program(change.program_id, "unknown", "".join(symbol.split("_", 3)[3:]), change.tag)
        self.programs[program.id] = program
        for each in program.subprograms:
            self.symbols.add(each)
        self._report(True, program, change)
