"""The `cmdline` and `user` terms of events, looked up when the event is read."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.values import Names, Printer, Shown


@frozen
class CommandLine(Printer):
    kind = "command_line"
    may_wait = True

    def show(self, raw: int, names: Names) -> Shown:
        return names.command_line(raw)


@frozen
class User(Printer):
    kind = "user"
    may_wait = True

    def show(self, raw: int, names: Names) -> Shown:
        return names.user(raw) or str(raw)
