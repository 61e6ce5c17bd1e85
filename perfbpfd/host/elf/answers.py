"""What the reader of binaries is asked, and what it answers. An offset is in the file, and an address in memory."""

from __future__ import annotations

import enum
from typing import NamedTuple

from perfbpfd.base.errors import Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.host.elf.handover import OpenFile


class Returns(enum.Enum):
    """Whether a probe hooks a function's returns, and whether it has seen the entry of each call that it records."""

    UNHOOKED = enum.auto()
    PAIRED = enum.auto()
    ALONE = enum.auto()


@frozen
class Needs:
    """What a probe wants of its functions."""

    returns: Returns = Returns.UNHOOKED
    reads_arguments: bool = False
    reads_result: bool = False
    # The user accepts a return probe where no safe way is known.
    unsafe_returns: bool = False


class ExitKind(enum.Enum):
    """How a function's returns are seen."""

    RETURN_INSTRUCTION = enum.auto()
    # At the instruction after each call of it.
    IN_CALLER = enum.auto()
    # By the kernel's return probe, which goes on its entry.
    RETURN_PROBE = enum.auto()


@frozen
class Function:
    """One place at which calls of a function begin: in a body of it, or in an inlined copy. Each call passes one."""

    name: str
    # Where the body begins. In an inlined copy, and at a place that the user has chosen, this is `address`.
    start: int
    address: int
    offset: int
    is_go: bool = False
    # The offsets at which its returns are seen.
    exits: tuple[int, ...] = ()
    exit_kind: ExitKind = ExitKind.RETURN_INSTRUCTION
    # Calls of other functions pass some of its exits too.
    shares_exits: bool = False
    # If not, it is inside another function's body, or the user has chosen a place inside this one's.
    is_entry: bool = True
    # The registers that no longer are as the caller left them.
    changed_registers: frozenset[str] = frozenset()
    # What the linker knows it by, and for each other function that has this very code, all the same of that.
    identity: str = ""
    shared_with: tuple[tuple[str, ...], ...] = ()
    # As in AttachPoint.
    waits_for_start: bool = False


@frozen
class Functions:
    """The functions that a pattern matches, and a few words on each function or part of one that was left out."""

    found: tuple[Function, ...]
    skipped: tuple[str, ...]
    # The pattern names them, and is no glob.
    are_named: bool


@frozen
class UsdtNote:
    """One site of a USDT probe. `semaphore` is an offset, or 0 if there is none."""

    provider: str
    name: str
    address: int
    offset: int
    semaphore: int
    arguments: str
    # In a process that starts later, the kernel raises another copy of the semaphore.
    has_shadowed_semaphore: bool = False
    # Why it must get no breakpoint, if so.
    hazard: str = ""
    waits_for_start: bool = False


@frozen
class Location:
    """Where a symbol is: its address or, if each thread has its own, its distance from the thread pointer."""

    number: int
    is_thread_local: bool


class Ready(NamedTuple):
    """The child is confined, and waits for questions."""


class Question(NamedTuple):
    """Call a method of the Binary in this file."""

    file: OpenFile
    method: str
    arguments: tuple[str | int | Needs, ...]


class Answer(NamedTuple):
    value: Functions | list[str] | tuple[UsdtNote, ...] | Location | int | None


class Failure(NamedTuple):
    """The parts of a ProbeError."""

    reason: Reason
    message: str
    hints: tuple[str, ...]


class LacksDisassembler(NamedTuple):
    """The question needs code to be read, and this child was started without the means."""
