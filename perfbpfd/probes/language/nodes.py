"""The nodes of the typed tree: the operations by which a program gets a value.

Sources and decoders build these, and compiler/emit/expressions.py turns them into C. A node is either a `Word` or
`Bytes`. It holds offsets, widths and signs but no C type, so two nodes are equal exactly if they do the same.

Reading memory can fail. A node has failed if any node below it has, and its value then means nothing.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterator

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.routes import Segments


@frozen
class Node:
    """One operation, with the nodes that it works on among its fields."""

    @property
    def can_fail_itself(self) -> bool:
        """Whether it can fail although every node below it has succeeded."""
        return False

    @property
    def can_fail(self) -> bool:
        return any(node.can_fail_itself for node in self.walk())

    @property
    def may_be_absent(self) -> bool:
        """Whether there may be nothing to read: no task in an interrupt, or no string past a vector's end."""
        return any(isinstance(node, OfTask | StringInVector) for node in self.walk())

    @property
    def names_cgroups(self) -> bool:
        """Whether it needs the probe's map of cgroup names."""
        return any(isinstance(node, KernfsNode) for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """This node and every node below it, each before its operands."""
        return itertools.chain((self,), self._below)

    @functools.cached_property
    def _below(self) -> tuple[Node, ...]:
        """Every node below it. The result is cached, since each pass of the compiler walks a tree many times."""
        items = (item for field in vars(self).values() for item in (field if isinstance(field, tuple) else (field,)))
        return tuple(part for item in items if isinstance(item, Node) for part in item.walk())


@frozen
class Word(Node):
    """A 64-bit number or address."""


@frozen
class Bytes(Node):
    """A value that is copied to its place, padded with zeros to `size` bytes, which are whole words."""

    size: int


# Words that the hook or the kernel supplies.


@frozen
class Literal(Word):
    number: int


class Fact(enum.Enum):
    """What a program can know without reading memory."""

    CONTEXT_ADDRESS = enum.auto()
    CPU = enum.auto()
    FUNCTION_ADDRESS = enum.auto()
    GID_AND_UID = enum.auto()
    LATENCY = enum.auto()
    PID_AND_TID = enum.auto()
    SITE_ID = enum.auto()
    TASK_ADDRESS = enum.auto()
    TIME = enum.auto()
    USER_REGISTERS = enum.auto()
    WALL_TIME = enum.auto()


@frozen
class Builtin(Word):
    fact: Fact


@frozen
class Datum(Word):
    """A number that differs from boot to boot, such as an address. The program reads it from the arena."""

    number: int


@frozen
class ContextField(Word):
    """An unsigned field of the context that the hook hands to the program."""

    offset: int
    size: int


@frozen
class RequestWord(Word):
    """One of the values that a protocol's parser has found for a request. probes/protocols/base.py has them."""

    position: int


@frozen
class ContextPointer(Word):
    """A word of the context that the verifier takes for a typed pointer, as a number that allows any arithmetic."""

    offset: int


@frozen
class UserRegister(Word):
    """One of the registers with which the running task has entered the kernel, by its offset in struct pt_regs."""

    offset: int


@frozen
class Mapped(Word):
    """An address that is NULL, or else that of a struct whose memory the kernel never unmaps."""

    address: Word


@frozen
class TaskField(Word):
    """A 32-bit member of the running task, loaded directly. With `through`, of the struct that the task points to."""

    offset: int
    through: int | None = None


@frozen
class KnownAddress(Word):
    """An address in a task, or in a struct that the task leads to, whose type the verifier knows.

    The task is the running one, or else the hook's argument at the offset `argument` of its context. From there, it
    follows the pointers at the offsets `hops`, none of which is ever NULL, and adds `offset`.
    """

    argument: int | None = None
    hops: tuple[int, ...] = ()
    offset: int = 0

    @property
    def can_fail_itself(self) -> bool:
        """As in KnownField."""
        return bool(self.hops)


@frozen
class KnownField(Word):
    """The unsigned number at such an address, which takes one plain load."""

    address: KnownAddress
    size: int

    @property
    def can_fail_itself(self) -> bool:
        """It never does. But another site of the probe may need a Load for the same, and their layouts must agree."""
        return True


@frozen
class CpuField(Word):
    """32 bits of this CPU's instance of one of the kernel's variables, which is given by its id in BTF."""

    variable: int
    offset: int


class OwnInterrupt(enum.Enum):
    """How a hook itself may interrupt the code that it is about."""

    NONE = enum.auto()
    # On x86-64, a kprobe's breakpoint passes for an NMI.
    BREAKPOINT = enum.auto()
    SAMPLE = enum.auto()


@frozen
class InInterrupt(Word):
    """Other than 0 if the hooked code runs in a hardware interrupt or a softirq."""

    # The kernel's preempt_count, and the first of its bits that count hardware interrupts.
    count: TaskField | CpuField
    hardirq_shift: int
    # The count of softirqs, if the kernel keeps that apart.
    softirqs: TaskField | None
    own: OwnInterrupt


@frozen
class Load(Word):
    """An unsigned number of up to 8 bytes, from kernel or user memory."""

    address: Word
    size: int

    @property
    def can_fail_itself(self) -> bool:
        return True


# Words made of other words.


@frozen
class Narrow(Word):
    """The low `size` bytes of a word, extended to 64 bits with or without their sign."""

    operand: Word
    size: int
    signed: bool


@frozen
class SwapBytes16(Word):
    """The two low bytes of a word, in the other order."""

    operand: Word


class Operator(enum.Enum):
    """An operation on two words. Arithmetic wraps around, and a comparison gives 0 or 1.

    Division rounds towards 0, and fails for a divisor of 0. A shift fails unless it is by 0 to 63 bits.
    """

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    LESS = enum.auto()
    EQUAL = enum.auto()


@frozen
class Operation(Word):
    operator: Operator
    left: Word
    right: Word
    # Whether both operands are taken as signed. That matters only to divisions, SHIFT_RIGHT and LESS.
    signed: bool = False

    @property
    def can_fail_itself(self) -> bool:
        known = self.right.number if isinstance(self.right, Literal) else None
        if self.operator in (Operator.DIVIDE, Operator.REMAINDER):
            return not known
        return self.operator in (Operator.SHIFT_LEFT, Operator.SHIFT_RIGHT) and known not in range(64)


@frozen
class Choice(Word):
    """One of two words, by whether `condition` is other than 0. Only the one that is chosen is read."""

    condition: Word
    if_true: Word
    if_false: Word


@frozen
class Let(Word):
    """`body`, in which each `Bound` stands for `value`. That is read once, however often it is used."""

    value: Word
    body: Word


@frozen
class Bound(Word):
    """The value of the nearest `Let` above."""


@frozen
class FailUnlessZero(Word):
    """`value`, which counts as unreadable unless `guard` is 0."""

    guard: Word
    value: Word

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class OfTask(Word):
    """`value`, which is about the running task. It fails in an interrupt, where that task is a bystander."""

    in_interrupt: InInterrupt
    value: Word

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class NameEnding(Word):
    """The 8 bytes before the NUL of a name in the kernel's memory, which has at most 255."""

    address: Word


@frozen
class InVector(Word):
    """The pointer at a position in a vector that ends in NULL. It is NULL if the vector ends before that."""

    vector: Word
    position: int

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class StringInVector(InVector):
    """The same pointer, to read its string. Past the vector's end it is absent, as a task is in an interrupt."""


@frozen
class Unambiguous(Word):
    """`value`. If that `is_untyped`, it fails from 2**31 to 2**32, where it may as well be a negative int."""

    value: Word
    is_untyped: bool

    @property
    def can_fail_itself(self) -> bool:
        return True


# Cgroups. Each of these words writes down the cgroup's names if the probe has not met it before.


@frozen
class KernfsNode(Node):
    """The address of a cgroup's `struct kernfs_node`, and where that struct keeps three of its members."""

    address: Word
    id_offset: int
    parent_offset: int
    name_offset: int

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class CgroupId(Word):
    cgroup: KernfsNode


@frozen
class CgroupNames(Word):
    """The address of the cgroup's names, laid out as cgroups.py says; 0 if they could not be written down."""

    cgroup: KernfsNode


@frozen
class PodText(Word):
    """The address of a text in the names of the cgroup's pod, as pods.py lays them out. It fails until those come."""

    cgroup: KernfsNode
    offset: int


@frozen
class FarCgroup(Word):
    """The id of the cgroup at the far end of a TCP socket, or 0. The probe's further hooks have named it."""

    socket: Word


@frozen
class UnitOf(Word):
    """The address of the unit's name of a cgroup that has been named. The id 0 has an empty one."""

    cgroup_id: Word


# Texts that the program puts together in its frame. Each gives the address of a string.


@frozen
class Spelled(Word):
    """The string is cut somewhere after as many bytes as anything can read of it."""

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class PathText(Spelled):
    """The whole path of the `struct path` at an address. `offsets` are those of the prelude's struct path_offsets."""

    path: Word
    offsets: tuple[int, ...]


@frozen
class ArgumentsText(Spelled):
    """Strings joined by spaces: those of a vector that ends in NULL, or with an `end` those that lie up to there."""

    start: Word
    end: Word | None = None


@frozen
class CountedText(Spelled):
    """The `length` bytes at an address, with a NUL after them. A negative length fails."""

    address: Word
    length: Word


@frozen
class SqlText(Spelled):
    """The statement at an address, with a question mark in the place of each literal."""

    address: Word


@frozen
class RouteNumber(Spelled):
    """Unlike the others it gives a number: that of the first route that the path at an address fits, or else 0."""

    address: Word
    routes: tuple[Segments, ...]


# Bytes.


@frozen
class LoadBytes(Bytes):
    """Bytes of kernel or user memory: exactly `size`, or `length` if that is no whole number of words."""

    address: Word
    length: int | None = None

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class LoadString(Bytes):
    """A string that ends in a NUL, cut to fit. Its `size` is 0 until the check pass knows what it is used for."""

    address: Word
    # For a string in an array, the length of the array.
    longest: int | None = None

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class Joined(Bytes):
    """Words, one after another."""

    words: tuple[Word, ...]


@frozen
class ChoiceOfBytes(Bytes):
    """As Choice. A branch may be shorter than `size`."""

    condition: Word
    if_true: Bytes
    if_false: Bytes


@frozen
class Corrected(ChoiceOfBytes):
    """A value that the start has saved, which is `if_false`, unless the end has learnt that another is better."""


@frozen
class LetForBytes(Bytes):
    """As Let."""

    value: Word
    body: Bytes


@frozen
class TaskName(Bytes):
    """The running task's `comm`: loaded directly from `offset` in the task, or by a helper if that is not known."""

    offset: int | None


@frozen
class KernelStack(Bytes):
    """The return addresses on the kernel's stack, innermost first."""

    # If not, a stack with no frame is a failed read.
    may_be_empty: bool = True
    # If the hook's registers lead to no frame, the running task's own stack is walked.
    asks_task: bool = False
    # A return address that is still in a register. It goes after the first frame.
    caller: Word | None = None

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class UserStack(Word):
    """The running task's user stack, which goes to the unwinder. Its value is the ticket by which to ask for it."""

    # Those of the prelude's struct task_offsets.
    offsets: tuple[int, ...]
    # Among the registers: the positions of the instruction, stack and frame pointers, and of the link register or -1.
    pointers_at: tuple[int, ...]
    # In a return probe: the address of the function that has just returned, or 0 if that is not known.
    returned_from: Word | None
    # Where this holds, the running task is a bystander, and the stack is sent empty.
    in_interrupt: InInterrupt | None = None
    # Whether to look for an interpreter's frames. That makes a program over ten times as slow to load.
    may_be_interpreted: bool = True
    # The stack is not the running task's, but the one that the start has had kept under this id.
    kept_as: Word | None = None

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class KeptStack(Word):
    """The id under which the unwinder keeps a user stack, for an end that may be in another thread."""

    stack: UserStack


@frozen
class NamedStack(Word):
    """The id of a user stack, which equal stacks share. The daemon is told the frames of each id."""

    stack: UserStack
    # Whether the unwinder keeps it too, so that an event can have it without a second walk.
    is_kept: bool


@frozen
class SchedulerCount(Word):
    """One of the running task's numbers in prelude/split.h: its macro, and the offsets that this takes."""

    macro: str
    offsets: tuple[int, ...]


# What the first of two hooks read and saved for the second. `position` counts the saved values.


@frozen
class SavedWord(Word):
    position: int
    may_have_failed: bool
    # The start has saved a Mapped address.
    is_mapped: bool = False

    @property
    def can_fail_itself(self) -> bool:
        return self.may_have_failed


@frozen
class SavedBytes(Bytes):
    position: int
    may_have_failed: bool
    # It is a string, and if reading it failed at the first hook, the second tries again.
    is_read_again: bool
    may_be_cut: bool

    @property
    def can_fail_itself(self) -> bool:
        return self.may_have_failed


def plus(word: Word, number: int) -> Word:
    return Operation(Operator.ADD, word, Literal(number)) if number else word


def shift_left(word: Word, bits: int) -> Word:
    return Operation(Operator.SHIFT_LEFT, word, Literal(bits))


def shift_right(word: Word, bits: int, signed: bool = False) -> Word:
    return Operation(Operator.SHIFT_RIGHT, word, Literal(bits), signed)


def equals(word: Word, number: int) -> Word:
    return Operation(Operator.EQUAL, word, Literal(number))


def masked(word: Word, mask: int) -> Word:
    return Operation(Operator.AND, word, Literal(mask))


def bytes_from(content: bytes) -> Joined:
    """A constant, whose length is a whole number of words."""
    return Joined(len(content), tuple(map(Literal, memoryview(content).cast("Q"))))
