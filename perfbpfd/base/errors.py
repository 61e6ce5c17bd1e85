"""The kinds of failure that a user is told about. Any other exception is a bug."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Iterable

from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import printable

PRIVILEGE_REMEDY = "run as root, or with CAP_SYS_ADMIN as the systemd unit does"
_MOST_CHOICES_LISTED = 24


class Keyword(str, enum.Enum):
    """An enum whose members print as their text, for words that end up in labels and JSON."""

    __str__ = str.__str__


class ProbeState(Keyword):
    """What a probe is doing. docs/architecture.md has the ways between these."""

    ATTACHED = "attached"
    WAITING = "waiting"
    SUSPENDED = "suspended"
    FAILED = "failed"


class Reason(Keyword):
    """Why a probe is not attached. docs/troubleshooting.md explains each."""

    NONE = ""
    STARTING = "starting"
    MODULE = "module"
    BINARY = "binary"
    MAX_RATE = "max_rate"
    ABSENT = "absent"
    AMBIGUOUS = "ambiguous"
    BLACKLISTED = "blacklisted"
    UNTRACEABLE = "untraceable"
    MISMATCH = "mismatch"
    NO_PMU = "no_pmu"
    UNSUPPORTED = "unsupported"
    PERMISSION = "permission"
    RESOURCES = "resources"
    LIMIT = "limit"
    UNSAFE = "unsafe"
    UNREADABLE = "unreadable"
    HEADERS = "headers"
    COMPILE = "compile"
    VERIFIER = "verifier"
    ATTACH = "attach"
    INTERNAL = "internal"

    @property
    def state(self) -> ProbeState:
        """The state of a probe that has this reason."""
        if self is Reason.NONE:
            return ProbeState.ATTACHED
        if self is Reason.MAX_RATE:
            return ProbeState.SUSPENDED
        if self in (Reason.STARTING, Reason.MODULE, Reason.BINARY):
            return ProbeState.WAITING
        return ProbeState.FAILED

    @property
    def leaves_hooks_valid(self) -> bool:
        """Whether hooks that are attached still count rightly, because the daemon is at fault and not the probe."""
        return self in (Reason.PERMISSION, Reason.RESOURCES, Reason.COMPILE, Reason.INTERNAL)


class Gap(Keyword):
    """Why hits may have passed unseen. docs/metrics.md explains each."""

    RESTART = "restart"
    RELOAD = "reload"
    SUSPENDED = "suspended"
    WAITING = "waiting"
    FAILED = "failed"
    SKIPPED = "skipped"
    LATE = "late"
    MOVED = "moved"
    TLS = "tls"
    HTTP2 = "http2"
    UNPARSED = "unparsed"
    UNTRACKED = "untracked"


@frozen
class Place:
    """A file, and a line of it if one is known."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


# The place of what was not read from a file.
NOWHERE = Place("")


class Problem(Exception):
    """One thing that is wrong, with its place and with hints on how to mend it."""

    def __init__(self, message: str, *hints: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hints = tuple(hint for hint in hints if hint)
        self.place = place
        self.probe = ""

    def at(self, place: Place | None, probe: str = "") -> Problem:
        """Fill in the place and the probe's name, unless the code that raised the problem knew them."""
        self.place = self.place or place
        self.probe = self.probe or probe
        return self

    @property
    def cause(self) -> str:
        """The message and the hints, without the place."""
        return "\n  ".join(printable(line) for line in (self.message, *self.hints))

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        probe = f'probe "{self.probe}": ' if self.probe else ""
        return printable(place + probe) + self.cause


class ConfigError(Exception):
    """A configuration that is wrong on every host. It holds all the problems that were found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class HostError(Exception):
    """This host cannot do the job. It prints as one line: the problem, then the remedy."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}; {remedy}" if remedy else problem)
        self.problem = problem
        self.remedy = remedy


class NoProfile(LookupError):
    """A profile was asked for, and there is no such probe or it has none."""


class NotOutstanding(NoProfile):
    """A profile of what is old was asked for, and the probe's hits have no age."""


class ProbeError(Problem):
    """One probe cannot run on this host. Other probes are not affected."""

    def __init__(self, reason: Reason, message: str, *hints: str, place: Place | None = None) -> None:
        super().__init__(message, *hints, place=place)
        self.reason = reason

    @property
    def state(self) -> ProbeState:
        return self.reason.state


class UnknownName(ProbeError):
    """An expression has the name of a field, an argument or a constant that its site lacks."""

    def __init__(self, name: str, message: str, *hints: str) -> None:
        super().__init__(Reason.MISMATCH, message, *hints)
        self.name = name


class FailedAfterChange(ProbeError):
    """A probe that is required or was running failed when it was too late to refuse. Other probes have changed."""

    def __init__(self, error: ProbeError) -> None:
        super().__init__(error.reason, error.message, *error.hints, place=error.place)
        self.probe = error.probe


class Stopped(Exception):
    """The work was given up, because the Engine is closing."""

    def __init__(self) -> None:
        super().__init__("the engine is closed")


def mismatch(message: str, *hints: str) -> ProbeError:
    """The error for an expression that does not fit the types of this kernel."""
    return ProbeError(Reason.MISMATCH, message, *hints)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A "did you mean" line, or the choices themselves when they are few and none is near."""
    names = sorted(set(choices))
    near = difflib.get_close_matches(word[:100], names, n=3)
    # The same letters in another order are the likeliest slip.
    near.sort(key=lambda name: sorted(name) != sorted(word))
    if near:
        return "did you mean " + " or ".join(prefix + name for name in near) + "?"
    if 0 < len(names) <= _MOST_CHOICES_LISTED:
        return "choose from: " + ", ".join(prefix + name for name in names)
    return ""
