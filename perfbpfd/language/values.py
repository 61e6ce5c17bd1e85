"""A value inside a program being written, and how the daemon prints it afterwards."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from perfbpfd.language.types import Int, Type

Shown = int | str | list[str] | None


class Topic(enum.Enum):
    """The kinds of name that can change while a probe runs."""

    SYMBOLS = enum.auto()
    INTERFACES = enum.auto()
    DEVICES = enum.auto()


class Names(Protocol):
    """What the host calls things now."""

    def symbol(self, address: int) -> str | None: ...
    def interface(self, index: int) -> str | None: ...
    def device(self, major: int, minor: int) -> str | None: ...
    def cgroup(self, cgroup_id: int) -> str | None: ...
    def command_line(self, pid: int) -> str | None: ...
    def user(self, uid: int) -> str | None: ...
    def has_task(self, tid: int) -> bool: ...
    def has_cgroup(self, cgroup_id: int) -> bool: ...


@dataclass(frozen=True)
class Printer:
    """Turns what the kernel captured, a word or bytes, into a label or a JSON value."""

    # Its name in the restart state.
    kind: ClassVar[str]
    # The host's names that this depends on, if they can change.
    topic: ClassVar[Topic | None] = None
    # Printing may have to wait for the host, so events with such a field are printed off the loop.
    may_wait: ClassVar[bool] = False
    # A word below 2**63 prints as itself.
    is_plain_number: ClassVar[bool] = False
    # How many raw values to allow for each printed one.
    spread: ClassVar[int] = 1

    def show(self, raw: Any, names: Names) -> Shown:
        raise NotImplementedError

    def is_gone(self, raw: Any, names: Names) -> bool:
        """Whether the value names something that has ended, such as a process."""
        return False

    def constants(self) -> Iterable[tuple[str, int]]:
        """The words that a filter or a map may use for raw values."""
        return ()

    def constant(self, word: str) -> int | None:
        return dict(self.constants()).get(word)

    def encode(self, word: str) -> bytes | None:
        """For values that are bytes: those that a word stands for."""
        return None


@dataclass(frozen=True)
class Value:
    """`code` is C for a number or a pointer, or for the address of an array or a struct."""

    type: Type
    code: str
    # C that is negative when a read on the way to this value failed.
    fault: str = ""
    printer: Printer | None = None
    # For a value that is not one word: writes it, zero-padded, to (destination, bytes); returns a fault.
    copy: Callable[[str, int], str] | None = None
    # The bytes that `copy` needs; 0 when the caller chooses.
    size: int = 0
    # For a number that stands for a name which the kernel also has: that name.
    as_text: Callable[[], Value] | None = None

    @property
    def signed(self) -> bool:
        return isinstance(self.type, Int) and self.type.signed


def any_fault(*faults: str) -> str:
    found = [fault for fault in dict.fromkeys(faults) if fault]
    return f"({' | '.join(found)})" if len(found) > 1 else "".join(found)
