"""What a decoder is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from perfbpfd.base.errors import mismatch
from perfbpfd.language.code import Code
from perfbpfd.language.types import Int, Pointer
from perfbpfd.language.values import Printer, Value


def need_number(value: Value, use: str) -> Value:
    if value.copy or not isinstance(value.type, Int | Pointer):
        raise mismatch(f"{use} needs a number, and this is {value.type.spelling}")
    return value


@dataclass(frozen=True)
class Decoder:
    """`capture` runs in the kernel, before keys are formed; without one, a number goes as it is.

    `printer` also serves for the fields of users' own programs, which no capture has touched.
    """

    name: str
    printer: Printer
    capture: Callable[[Code, Value], Value] | None = None

    def apply(self, code: Code, value: Value) -> Value:
        value = replace(value, printer=None, as_text=None)
        captured = self.capture(code, value) if self.capture else need_number(value, f"{self.name}()")
        return replace(captured, printer=captured.printer or self.printer)
