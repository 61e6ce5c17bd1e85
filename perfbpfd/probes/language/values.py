"""A typed value of a program, and how the daemon prints what was captured of it."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.nodes import Bytes, Node, Word
from perfbpfd.probes.language.types import Int, Pointer, Type, is_signed

# A printed value. None stands for one that could not be read.
Shown = int | str | list[str] | None


class Topic(enum.Enum):
    """The kinds of name, and other facts of the host, that can change while a probe runs."""

    SYMBOLS = enum.auto()
    INTERFACES = enum.auto()
    DEVICES = enum.auto()
    USER_CODE = enum.auto()
    PODS = enum.auto()
    # Cgroups whose paths no program writes down.
    CGROUPS = enum.auto()
    # Which CPUs are online.
    CPUS = enum.auto()


class NearestSymbol(NamedTuple):
    """A symbol of the kernel's. `module` is empty for the kernel proper."""

    address: int
    name: str
    module: str


class Names(Protocol):
    """What the host calls things now."""

    def symbol(self, address: int) -> str | None: ...
    def nearest_symbols(self, addresses: tuple[int, ...]) -> list[NearestSymbol | None]: ...
    def kernel_stack(self, addresses: bytes) -> list[str]: ...
    def user_symbol(self, pid: int, address: int, end_of_code: int) -> str | None: ...
    def user_stack(self, ticket: int) -> list[str] | None: ...
    def interface(self, index: int) -> str | None: ...
    def device(self, major: int, minor: int) -> str | None: ...
    def cgroup(self, cgroup_id: int) -> str | None: ...
    def pod(self, uid: str) -> tuple[str, str] | None: ...
    def container(self, pod_uid: str, container_id: str) -> str | None: ...
    def command_line(self, pid: int) -> str | None: ...
    def user(self, uid: int) -> str | None: ...
    def has_task(self, tid: int) -> bool: ...
    def has_cgroup(self, cgroup_id: int) -> bool: ...


@frozen
class Pattern:
    """How a value begins if it matches: the bytes of `content`, in the bits of `mask`."""

    content: bytes
    mask: bytes

    @classmethod
    def exactly(cls, content: bytes) -> Pattern:
        return cls(content, b"\xff" * len(content))


@frozen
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
    # How many different raw values to make room for, for each printed one.
    keys_per_label: ClassVar[int] = 1
    has_two_numberings: ClassVar[bool] = False
    is_address: ClassVar[bool] = False
    # Set if what it prints cannot be compared in the kernel: the message and the remedy.
    why_not_comparable: ClassVar[tuple[str, str] | None] = None

    def show(self, raw: Any, names: Names) -> Shown:
        """The printed form of a captured word or of captured bytes."""
        raise NotImplementedError

    def is_gone(self, raw: Any, names: Names) -> bool:
        """Whether the value names something that has ended, such as a process."""
        return False

    @property
    def can_be_gone(self) -> bool:
        """Whether `is_gone` is worth asking."""
        return type(self).is_gone is not Printer.is_gone

    def constants(self) -> Iterable[tuple[str, int]]:
        """The words that a filter or a map may use for raw values."""
        return ()

    def constant(self, word: str) -> int | None:
        """For values that are numbers: the one that a word stands for."""
        return dict(self.constants()).get(word)

    def second_constant(self, word: str) -> int | None:
        """For a printer that `has_two_numberings`: the other number that a word stands for."""
        return None

    def network(self, word: str, size: int) -> Pattern | None:
        """For a printer that `is_address`: what a value of `size` bytes holds if it lies in this network."""
        return None

    def encode(self, word: str) -> bytes | None:
        """For values that are bytes: those that a word stands for."""
        return None

    def encode_prefix(self, word: str) -> bytes | None:
        """The bytes at the start of every value whose text begins with `word`."""
        encoded = self.encode(word)
        return None if encoded is None else encoded.removesuffix(b"\0")


@frozen
class Value:
    """A node of the typed tree with its C type. The node of an array or a struct gives its address."""

    type: Type
    node: Node
    # None until a decoder or the type has chosen one.
    printer: Printer | None = None
    # For a number that stands for a name which the kernel also has, such as a cgroup's id: that name.
    as_text: Value | None = None
    # It is what a kernel function returned, so it tells of an error only if it is negative.
    is_kernel_result: bool = False
    # It is a whole register, of which the program may mean only the lower half.
    is_untyped: bool = False

    @property
    def is_bytes(self) -> bool:
        return isinstance(self.node, Bytes)

    @property
    def is_number(self) -> bool:
        """Whether it is an integer or a pointer."""
        return not self.is_bytes and isinstance(self.type, Int | Pointer)

    @property
    def signed(self) -> bool:
        return is_signed(self.type)

    @property
    def word(self) -> Word:
        """The node of a value that is known not to be bytes."""
        assert isinstance(self.node, Word)
        return self.node
