"""What a constant means beside a value, in arithmetic, in filters and in labels' maps."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, UnknownName, mismatch, suggest
from perfbpfd.compiling.compiler.tree import Sign, size_of
from perfbpfd.probes.decoders.plain import by_type
from perfbpfd.probes.decoders.string import is_string
from perfbpfd.probes.language.access import Types
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.syntax import Constant
from perfbpfd.probes.language.types import REGISTER, UINT64
from perfbpfd.probes.language.values import Pattern, Printer, Value
from perfbpfd.probes.sources.terms import COMM

# The bytes that are kept of a string, with its NUL: where it is only compared, and where it is printed.
STRING_SIZE = 64
PRINTED_STRING_SIZE = 256

LARGEST_SIGNED = (1 << 63) - 1
_C_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Use(enum.Enum):
    """What a value is read for. Some values can be taken in two ways, and this chooses."""

    # A `char *` is a string, and a cgroup is its id, which the daemon prints.
    PRINT = enum.auto()
    # A `char *` is an address.
    NUMBER = enum.auto()
    # To be compared with a word: a cgroup is its name.
    TEXT = enum.auto()


def string_room(least: int, constants: Iterable[Constant], printer: Printer) -> int:
    """How many bytes to keep of a string, so that a longer one, cut short, cannot pass for one of these constants."""
    # A constant's encoding has its NUL. One byte more shows whether the string goes on.
    needed = max((len(printer.encode(constant.text) or b"") + 1 for constant in constants), default=0)
    return least if needed <= least else round_up(needed, STRING_SIZE)


def number_of(constant: Constant, value: Value, types: Types) -> int:
    """The number that a constant stands for: itself, a name that the value prints, or a constant of the kernel's."""
    if constant.number is not None:
        return constant.number
    as_number = replace(value, type=UINT64) if is_string(value.type) else value
    printer = by_type(types, as_number).printer
    assert printer
    found = printer.constant(constant.text)
    known = [name for name, _ in printer.constants()]
    if found is None and not known and _C_NAME.fullmatch(constant.text):
        found = types.enumerator(constant.text)
    if found is None:
        raise UnknownName(
            constant.text,
            f'"{constant.text}" is no value of {value.type.spelling}',
            suggest(constant.text, known) or "write a number, or the name of a constant of one of the kernel's enums",
        )
    return found


def sign_of(value: Value) -> Sign:
    if value.type == REGISTER:
        return Sign.AS_CONSTANT
    return Sign.SIGNED if value.signed else Sign.UNSIGNED


def depends_on_width(question: str, name: str = "") -> ProbeError:
    """The error for a question about a register of unknown type."""
    return mismatch(
        f"{name or 'the value'} has no type here, and {question} depends on its width",
        f"write {name or 'VALUE'}.as(int) or {name or 'VALUE'}.as(long); or give the program debug information",
    )


def comparable_number(constant: Constant, value: Value, types: Types, is_mask: bool = False) -> int:
    """The number to compare a value with. Unless it is a mask, it must have a sign that the value can have."""
    if constant.number is None and value.printer and value.printer.why_not_comparable:
        raise mismatch(*value.printer.why_not_comparable)
    number = number_of(constant, value, types)
    if is_mask:
        return number
    if value.is_untyped and constant.number is not None and number < 0:
        raise depends_on_width(f"whether it is {constant}")
    sign, bits = sign_of(value), 8 * value.type.size
    outside = f"{constant} is outside the range of {value.type.spelling}"
    if sign is Sign.SIGNED and number > LARGEST_SIGNED:
        raise mismatch(f"{outside}, which is signed", f"cast the left side, as in .as(u{bits})")
    if sign is Sign.UNSIGNED and number < 0:
        raise mismatch(f"{outside}, which is unsigned", f"cast the left side, as in .as(s{bits})")
    return number


def network_of(constant: Constant, value: Value) -> Pattern | None:
    """The pattern for an address or a network, if the value is an address and the constant no plain number."""
    if not (value.printer and value.printer.is_address) or constant.number is not None:
        return None
    network = value.printer.network(constant.text, size_of(value.node) or WORD)
    if network is None:
        hint = "write one as 10.1.2.3, 10.0.0.0/8 or 2001:db8::/32; what holds only IPv4 matches no IPv6"
        raise mismatch(f'"{constant}" is no address or network that this value can have', hint)
    return network


def pattern_of(text: str, value: Value, allows_prefix: bool, any_length: bool = False) -> Pattern:
    """The bytes with which a value begins if it matches `text`. With `allows_prefix`, a final `*` matches the rest.

    They must fit the value, unless it is a string of `any_length`.
    """
    assert value.printer
    if value.printer.why_not_comparable:
        raise mismatch(*value.printer.why_not_comparable)
    is_prefix = allows_prefix and text.endswith("*")
    word = text[:-1] if is_prefix else text
    whole = value.printer.encode(word)
    pattern = value.printer.encode_prefix(word) if is_prefix else whole
    if whole is None or pattern is None:
        raise mismatch(f'"{word}" is no value of {value.type.spelling}')
    if not any_length and len(whole) > (size_of(value.node) or 0):
        limit = "comm holds only the first 15 bytes of a name" if value.type == COMM else "the field is shorter"
        raise mismatch(f'"{word}" can never match: {limit}')
    return Pattern.exactly(pattern)
