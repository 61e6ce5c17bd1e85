"""errno(): the name of an error number of either sign."""

from __future__ import annotations

import errno

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Named
from perfbpfd.probes.language.access import Types, need_number
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Choice, Let, Literal, Narrow, Operation, Operator, Word
from perfbpfd.probes.language.types import INT64, RESULT_REGISTER, SYSCALL_RESULT, Pointer, Type
from perfbpfd.probes.language.values import Names, Shown, Value

_MAX_ERRNO = 4095
# Where a number has two names, the first here is the kernel's own.
_PREFERRED = {"OK": 0, "EAGAIN": 11, "EDEADLK": 35, "EOPNOTSUPP": 95, "EHWPOISON": 133}
# Never seen by programs, but probes see them (include/linux/errno.h).
_INTERNAL = {
    "ERESTARTSYS": 512,
    "ERESTARTNOINTR": 513,
    "ERESTARTNOHAND": 514,
    "ENOIOCTLCMD": 515,
    "ERESTART_RESTARTBLOCK": 516,
    "EPROBE_DEFER": 517,
    "ENOTSUPP": 524,
    "EIOCBQUEUED": 529,
}
_PUBLIC = {name: number for name, number in vars(errno).items() if name.startswith("E")}


@frozen
class Errno(Named):
    kind = "errno"

    def show(self, raw: int, names: Names) -> Shown:
        return super().show(abs(signed(raw)), names)


def _is_result_or_error(type_: Type) -> bool:
    """Whether a value is an address, a descriptor or a count of bytes, unless it is a small negative number."""
    return isinstance(type_, Pointer) or type_ == SYSCALL_RESULT or type_.spelling == "ssize_t"


def _negated(word: Word) -> Word:
    return Operation(Operator.SUBTRACT, Literal(0), word)


def _capture(types: Types, value: Value) -> Value:
    """The error's positive number, or 0 for success."""
    number = need_number(value, "errno()").word
    if value.is_kernel_result and (value.type.size < WORD or value.type == RESULT_REGISTER):
        # Whatever its declared type, an error is a negative int.
        number = Narrow(number, size=4, signed=True)
    if value.is_kernel_result or _is_result_or_error(value.type):
        is_error = Operation(Operator.LESS, Bound(), Literal(_MAX_ERRNO + 1))
        return Value(INT64, Let(_negated(number), Choice(is_error, Bound(), Literal(0))))
    as_int = Narrow(number, size=4, signed=True)
    is_negative = Operation(Operator.LESS, Bound(), Literal(0), signed=True)
    return Value(INT64, Let(as_int, Choice(is_negative, _negated(Bound()), Bound())))


DECODERS = [
    Decoder("errno", Errno(tuple({**_PREFERRED, **_PUBLIC, **_INTERNAL}.items())), _capture, takes_any_number=True)
]
