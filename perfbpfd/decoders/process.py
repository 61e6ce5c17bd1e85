"""The `cmdline` and `user` terms of events, looked up when the event is read."""

from __future__ import annotations

from dataclasses import dataclass

from perfbpfd.model.values import Names, Printer, Shown


@dataclass(frozen=True)
class CommandLine(Printer):
    def show(self, raw: int, names: Names) -> Shown:
        return names.command_line(raw)


@dataclass(frozen=True)
class User(Printer):
    def show(self, raw: int, names: Names) -> Shown:
        return names.user(raw) or str(raw)
