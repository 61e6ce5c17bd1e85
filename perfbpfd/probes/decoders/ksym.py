"""ksym(): the kernel, module or BPF function that holds an address. Also the `stack` term."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace

from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.export.profile import TRUNCATED
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language.access import Types, need_number
from perfbpfd.probes.language.nodes import Bound, KernelStack, Let, Operation, Operator, Word, shift_right
from perfbpfd.probes.language.types import UINT64, Array
from perfbpfd.probes.language.values import Names, Printer, Shown, Topic, Value

_STACK_TYPE = Array(UINT64, 32, "a stack")
_FIRST_KERNEL_ADDRESS = 1 << 63
_CALLER_OF_PROGRAMS = "trace_call_bpf"
# Of a profile's stack.
MOST_FRAMES = 64
_PROFILE_STACK_TYPE = Array(UINT64, MOST_FRAMES, "a stack")
# The code between a hook and the helper that walks its stack.
_MACHINERY = re.compile(
    r"\[unknown\]|_*(bpf_(prog|trampoline|trace|get_stack|get_task_stack)|perf_(trace|syscall|call_bpf)|traceiter"
    r"|trace_call_bpf)[\w.]*"
)
# Only the part of that which fentry adds. The stacks of system calls keep the frames of perf.
_TRAMPOLINE = re.compile(r"\[unknown\]|bpf_(prog|trampoline)_\w*")


def _name(address: int, names: Names) -> str:
    if address < _FIRST_KERNEL_ADDRESS:
        return "[user]"
    return names.symbol(address) or "[unknown]"


@frozen
class SymbolName(Printer):
    kind = "symbol"
    topic = Topic.SYMBOLS
    may_wait = True
    # Many addresses lie in one function.
    keys_per_label = 8

    def show(self, raw: int, names: Names) -> Shown:
        return _name(raw, names)


@frozen
class Stack(Printer):
    kind = "stack"
    topic = Topic.SYMBOLS
    may_wait = True

    def show(self, raw: bytes, names: Names) -> Shown:
        addresses = itertools.takewhile(lambda address: address != 0, memoryview(raw).cast("Q"))
        return self.without_machinery([_name(address, names) for address in addresses])

    def without_machinery(self, frames: list[str]) -> list[str]:
        """The frames from the hook on. A stack that was walked from the hook's registers has no others."""
        return frames


@frozen
class TaskStack(Stack):
    """A stack that may have been walked from inside the program, whose own frames are left out."""

    kind = "task_stack"

    def without_machinery(self, frames: list[str]) -> list[str]:
        if _CALLER_OF_PROGRAMS in frames:
            return frames[frames.index(_CALLER_OF_PROGRAMS) + 1 :]
        # The hook for 32-bit callers is in a trampoline.
        return list(itertools.dropwhile(_TRAMPOLINE.fullmatch, frames))


@frozen
class TrampolineStack(Stack):
    """A stack that was walked from a trampoline's program. The frames of those two are left out."""

    kind = "trampoline_stack"

    def without_machinery(self, frames: list[str]) -> list[str]:
        return list(itertools.dropwhile(_MACHINERY.fullmatch, frames))


@frozen
class ProfileStack(Printer):
    """A stack as one text, of which a ledger can make a label."""

    kind = "profile_stack"
    topic = Topic.SYMBOLS

    # It may have been walked from inside the program, and not from the registers of a sample.
    has_machinery: bool

    def show(self, raw: bytes, names: Names) -> Shown:
        return self.text(names.kernel_stack(raw))

    def text(self, frames: list[str]) -> str:
        """Each name ends in a semicolon, and one more ends the text. So only a failed read is an empty label."""
        if len(frames) == MOST_FRAMES:
            frames = [*frames, TRUNCATED.name]
        if self.has_machinery and (own := list(itertools.dropwhile(_MACHINERY.fullmatch, frames))):
            frames = own
        return "".join(f"{name};" for name in frames) + ";"

    @staticmethod
    def names_in(text: str) -> list[str] | None:
        """The reverse of `text`. The leaf comes first."""
        return text.split(";")[:-2] if text else None


def profile_stack(of_events: Value, has_machinery: bool) -> Value:
    """A hook's `stack` term as a profile takes it, which is deeper."""
    assert isinstance(of_events.node, KernelStack)
    node = replace(of_events.node, size=_PROFILE_STACK_TYPE.size)
    return Value(_PROFILE_STACK_TYPE, node, ProfileStack(has_machinery))


def _capture(types: Types, value: Value) -> Value:
    """A kernel address as it is, and 0 for any user address: those all print alike, so they need only one key."""
    all_ones_if_kernel = shift_right(Bound(), 63, signed=True)
    return Value(UINT64, Let(need_number(value, "ksym()").word, Operation(Operator.AND, Bound(), all_ones_if_kernel)))


def stack(types: Types) -> Value:
    """The `stack` term."""
    return Value(_STACK_TYPE, KernelStack(_STACK_TYPE.size), Stack())


def stack_in_trampoline(types: Types) -> Value:
    """The `stack` term at fentry and fexit."""
    return Value(_STACK_TYPE, KernelStack(_STACK_TYPE.size), TrampolineStack())


def stack_with_caller(caller: Word) -> Value:
    """The `stack` term at a function's entry, on a machine that does not put the return address on the stack."""
    return Value(_STACK_TYPE, KernelStack(_STACK_TYPE.size, caller=caller), Stack())


def stack_in_system_call(types: Types) -> Value:
    """The `stack` term at a system call's tracepoint, where Linux 6.1 hands the program the user's registers."""
    has_btf = types.named("struct task_struct") is not None
    return Value(_STACK_TYPE, KernelStack(_STACK_TYPE.size, may_be_empty=False, asks_task=has_btf), TaskStack())


DECODERS = [Decoder("ksym", SymbolName(), _capture)]
