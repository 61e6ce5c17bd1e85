"""What a decoder is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.access import Types, need_number
from perfbpfd.probes.language.values import Printer, Value


@frozen
class Decoder:
    """A function of the expression language, such as `errno()`. It has one half in the kernel and one in the daemon.

    `capture` gives the value that the program stores and compares. Without it, a number is stored as it is.
    `printer` prints that value, unless `capture` has chosen another printer. It also serves for the fields of users'
    own programs, which no capture has touched.
    """

    name: str
    printer: Printer
    capture: Callable[[Types, Value], Value] | None = None
    # It makes sense only of what `capture` reads, and so not of a field of a user's program.
    reads_memory: bool = False
    # What it prints are words, so a word that it is compared with is one of those, and no term.
    prints_names: bool = True
    # The fewest bytes to keep of its string, unless a `size` says otherwise.
    least_room: int = 0
    # For checking with no kernel: a value like those that it gives, or that it gives the same for any number.
    any_result: Value | None = None
    takes_any_number: bool = False

    def apply(self, types: Types, argument: Value) -> Value:
        """The value of `NAME(argument)`. Raises ProbeError if the argument's type does not fit."""
        plain = replace(argument, printer=None, as_text=None)
        captured = self.capture(types, plain) if self.capture else need_number(plain, f"{self.name}()")
        return replace(captured, printer=captured.printer or self.printer, is_kernel_result=False)
