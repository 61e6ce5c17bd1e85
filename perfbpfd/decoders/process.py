"""The `cmdline` and `user` terms of events, looked up when the event is read."""

from __future__ import annotations

from dataclasses import dataclass

from perfbpfd.language.values import Names, Printer, Shown


@dataclass(frozen=True)
class CommandLine(Printer):
    kind = "command_line"
    may_wait = True

    def show(self, raw: int, names: Names) -> Shown:
        return names.command_line(raw)


@dataclass(frozen=True)
class User(Printer):
    kind = "user"
    may_wait = True

    def show(self, raw: int, names: Names) -> Shown:
        return names.user(raw) or str(raw)
