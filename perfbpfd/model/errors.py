"""The kinds of failure that a user is told about. Anything else is a bug."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from perfbpfd.model.text import printable


@dataclass(frozen=True)
class Place:
    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Fault(Exception):
    """Something wrong, with its place and the lines that help to mend it."""

    def __init__(self, message: str, *hints: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hints = tuple(hint for hint in hints if hint)
        self.place = place
        self.probe = ""

    def at(self, place: Place | None, probe: str = "") -> Fault:
        """Fill in what the code that raised the fault did not know."""
        self.place = self.place or place
        self.probe = self.probe or probe
        return self

    @property
    def cause(self) -> str:
        return "\n  ".join(printable(line) for line in (self.message, *self.hints))

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        probe = f'probe "{self.probe}": ' if self.probe else ""
        return printable(place + probe) + self.cause


class ConfigError(Exception):
    """A configuration that is wrong on every host. Holds all of its faults."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = tuple(faults)
        super().__init__("\n".join(map(str, self.faults)))


class HostError(Exception):
    """This host cannot do the job. The message is one line and ends with the remedy."""


class ProbeError(Fault):
    """One probe cannot run here. `reason` is the word that its state metric carries."""

    def __init__(self, reason: str, message: str, *hints: str, place: Place | None = None) -> None:
        super().__init__(message, *hints, place=place)
        self.reason = reason

    @property
    def state(self) -> str:
        return "waiting" if self.reason in ("module", "binary") else "failed"


def mismatch(message: str, *hints: str) -> ProbeError:
    """An expression does not fit the types that this kernel has."""
    return ProbeError("mismatch", message, *hints)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A "did you mean" line, or the choices themselves when they are few and none is near."""
    names = sorted(set(choices))
    near = difflib.get_close_matches(word[:100], names, n=3)
    if near:
        return "did you mean " + " or ".join(prefix + name for name in near) + "?"
    return "choose from: " + ", ".join(prefix + name for name in names) if 0 < len(names) <= 24 else ""
