"""usym(): the function or variable at an address in the running process. Also how the `ustack` term prints."""

from __future__ import annotations

import struct

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language.access import Types, need_number, offset_of
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Builtin, Fact, Joined, Literal, Load, Word, plus, shift_right
from perfbpfd.probes.language.types import UINT64, Array
from perfbpfd.probes.language.values import Names, Printer, Shown, Topic, Value

# The process, the address, and where the code of its program ends. That tells apart the programs that it has run.
_RAW = struct.Struct("=3Q")
_TYPE = Array(UINT64, 3, "a user function")


@frozen
class UserSymbol(Printer):
    kind = "user_symbol"
    topic = Topic.USER_CODE
    may_wait = True
    # Many addresses lie in one function, and many processes have it.
    keys_per_label = 8
    why_not_comparable = ("usym() names an address only after the hit", "compare the address, or filter in PromQL")

    def show(self, raw: bytes, names: Names) -> Shown:
        return names.user_symbol(*_RAW.unpack(raw)) or "[unknown]"

    def is_gone(self, raw: bytes, names: Names) -> bool:
        return not names.has_task(_RAW.unpack(raw)[0])


@frozen
class UserStack(Printer):
    """The raw value is the ticket under which the stack went to the unwinder."""

    kind = "user_stack"
    topic = Topic.USER_CODE
    may_wait = True

    def show(self, raw: int, names: Names) -> Shown:
        return names.user_stack(raw)


def _capture(types: Types, value: Value) -> Value:
    pid = shift_right(Builtin(Fact.PID_AND_TID), 32)
    end_of_code: Word = Literal(0)
    if types.named("struct task_struct"):
        memory = Load(plus(Builtin(Fact.TASK_ADDRESS), offset_of(types, "task_struct", "mm")), WORD)
        end_of_code = Load(plus(memory, offset_of(types, "mm_struct", "end_code")), WORD)
    return Value(_TYPE, Joined(_RAW.size, (pid, need_number(value, "usym()").word, end_of_code)))


DECODERS = [Decoder("usym", UserSymbol(), _capture, reads_memory=True, takes_any_number=True)]
