"""errno(): the name of an error number of either sign."""

from __future__ import annotations

import errno
from dataclasses import dataclass

from perfbpfd.base.quantities import signed
from perfbpfd.decoders.base import Decoder, need_number
from perfbpfd.decoders.plain import Named
from perfbpfd.language.code import Code
from perfbpfd.language.types import INT64, SYSCALL_RESULT, Pointer
from perfbpfd.language.values import Names, Shown, Value

_MAX_ERRNO = 4095
# Where a number has two names, the first here is the kernel's own.
_PREFERRED = {"OK": 0, "EAGAIN": 11, "EDEADLK": 35, "EOPNOTSUPP": 95, "EHWPOISON": 133}
# Never seen by programs, but probes see them (include/linux/errno.h).
_INTERNAL = {"ERESTARTSYS": 512, "ERESTARTNOINTR": 513, "ERESTARTNOHAND": 514, "ENOIOCTLCMD": 515}
_INTERNAL |= {"ERESTART_RESTARTBLOCK": 516, "EPROBE_DEFER": 517, "ENOTSUPP": 524, "EIOCBQUEUED": 529}
_PUBLIC = {name: number for name, number in vars(errno).items() if name.startswith("E")}


@dataclass(frozen=True)
class Errno(Named):
    kind = "errno"

    def show(self, raw: int, names: Names) -> Shown:
        return super().show(abs(signed(raw)), names)


def _capture(code: Code, value: Value) -> Value:
    number = need_number(value, "errno()").code
    if isinstance(value.type, Pointer) or value.type == SYSCALL_RESULT or value.type.spelling == "ssize_t":
        # An address, a descriptor or a count of bytes is success, whatever error shares its number.
        result = f"-{number} <= {_MAX_ERRNO} ? -{number} : 0"
    else:
        result = f"(s32){number} < 0 ? -(s64)(s32){number} : (s32){number}"
    return Value(INT64, code.let(f"SETTLE({result})"), value.fault)


DECODERS = [Decoder("errno", Errno(tuple({**_PREFERRED, **_PUBLIC, **_INTERNAL}.items())), _capture)]
