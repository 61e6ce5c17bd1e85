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


@frozen
class Exit:
    """One place at which to see a function return: a return instruction, or else where a return probe goes."""

    offset: int
    is_return_probe: bool


@frozen
class Function:
    """One body of a function. Each call passes its `address` once, with its arguments in place."""

    name: str
    address: int
    offset: int
    is_go: bool = False
    exits: tuple[Exit, ...] = ()
    # Some exits lie in functions that it jumps to, and so serve their other callers too.
    shares_exits: bool = False
    warnings: tuple[str, ...] = ()
    # If not, the user has chosen a place inside a function.
    is_entry: bool = True


@frozen
class Functions:
    """The functions that a pattern matches, and a few words on each match that was left out."""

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
