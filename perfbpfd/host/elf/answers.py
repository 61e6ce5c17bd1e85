"""What the reader of binaries is asked, and what it answers. An offset is in the file, and an address in memory."""

from __future__ import annotations

import enum
from dataclasses import field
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
    # Nothing unwinds through the function, so a return probe is safe, and it is the first choice.
    never_unwinds: bool = False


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
    # What the linker knows it by. `shared_with` is as in Site.
    identity: str = ""
    shared_with: tuple[tuple[str, ...], ...] = ()
    # The number of its entry in the debug information, if it is an inlined copy.
    inlined_copy: int = 0
    # The compiler may have changed how its body is called.
    is_clone: bool = False
    # It is in an inlined copy, or in a clone that the user has not named. Its registers are not those of a call.
    has_moved_arguments: bool = False
    # As in AttachPoint.
    waits_for_start: bool = False


@frozen
class Functions:
    """The functions that a pattern matches, and a few words on each function or part of one that was left out."""

    found: tuple[Function, ...]
    skipped: tuple[str, ...]
    # The pattern names them, and is no glob.
    are_named: bool


class TypeKind(enum.Enum):
    INTEGER = enum.auto()
    POINTER = enum.auto()
    ARRAY = enum.auto()
    STRUCT = enum.auto()
    # These two cannot be read. A float has a register of its own kind, and the other is void, a function and the like.
    FLOAT = enum.auto()
    OTHER = enum.auto()


@frozen
class TypeInfo:
    """A type of a program. The fields mean what they do in language/types.py."""

    kind: TypeKind
    spelling: str
    size: int = 0
    is_signed: bool = False
    is_character: bool = False
    enumerators: tuple[tuple[str, int], ...] = ()
    # What a pointer leads to, or an array's element.
    target: TypeInfo | None = None
    length: int = 0
    # For a struct: the number by which to ask for its members.
    entry: int = 0
    text: tuple[int, int] | None = None
    is_reference: bool = False


@frozen
class Member:
    name: str
    type: TypeInfo
    bit_offset: int
    bits: int = 0


@frozen
class Slice:
    """Where `size` bytes of a value are, from its byte `start` on.

    Take the register, or 0 if there is none, and add the first offset. For each further offset, load a word from
    there and add that offset. The result is their address; or else, shifted right and masked, the bytes themselves.
    """

    # In the place of a register: where the file is loaded, and the stack pointer at the function's entry.
    LOAD_ADDRESS = "load address"
    ENTRY_STACK = "entry stack"

    register: str
    offsets: tuple[int, ...] = (0,)
    is_in_memory: bool = False
    start: int = 0
    size: int = 0
    shift: int = 0
    mask: int = (1 << 64) - 1

    @property
    def is_cut(self) -> bool:
        return self.mask != Slice.mask

    @property
    def is_constant(self) -> bool:
        return not self.register and len(self.offsets) == 1 and not self.is_in_memory and not self.is_cut


@frozen
class Parameter:
    """It has no slices if the compiler has optimised it out."""

    name: str
    type: TypeInfo
    slices: tuple[Slice, ...] = ()
    # Its callers may pass nothing for it, so the later ones may have moved up.
    may_be_dropped: bool = False


@frozen
class Prototype:
    """What a function takes and gives, and where that is at one of its places."""

    parameters: tuple[Parameter, ...]
    # Only Go has other than one.
    results: tuple[TypeInfo, ...]
    is_go: bool
    # For each register, or `sp+N`, with one number: its parameter, or nothing if it is a member of one; and its type.
    in_registers: dict[str, tuple[str, TypeInfo]] = field(default_factory=dict)
    # The types in the first registers of the result, as far as they are known.
    result_words: tuple[TypeInfo, ...] = ()
    keeps_result: bool = True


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


class Members(NamedTuple):
    found: tuple[Member, ...]


class Prototypes(NamedTuple):
    """By the names of their functions."""

    found: dict[str, Prototype]


class Ready(NamedTuple):
    """The child is confined, and waits for questions."""


class Question(NamedTuple):
    """Call a method of the Binary in this file."""

    file: OpenFile
    method: str
    arguments: tuple[str | int | Needs | Function, ...]


class Answer(NamedTuple):
    value: (
        Functions
        | Prototype
        | Prototypes
        | TypeInfo
        | Members
        | list[str]
        | tuple[UsdtNote, ...]
        | Location
        | bool
        | int
        | None
    )


class Failure(NamedTuple):
    """The parts of a ProbeError."""

    reason: Reason
    message: str
    hints: tuple[str, ...]


class LacksDisassembler(NamedTuple):
    """The question needs code to be read, and this child was started without the means."""
