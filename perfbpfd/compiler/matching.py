"""Comparing a value with a constant, for filters and for labels' maps."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.errors import mismatch
from perfbpfd.base.quantities import U64
from perfbpfd.compiler.scope import Scope, Want
from perfbpfd.decoders.owner import Cgroup
from perfbpfd.language.layout import round_up
from perfbpfd.language.syntax import Constant
from perfbpfd.language.types import REGISTER
from perfbpfd.language.values import Value
from perfbpfd.sources.terms import COMM

STRING_SIZE = 64


def want(constants: Sequence[Constant]) -> Want:
    return Want.NUMBER if all(constant.number is not None for constant in constants) else Want.WORD


def room(constants: Sequence[Constant], least: int = STRING_SIZE) -> int:
    """Enough that a longer string, cut short, cannot pass for one of these."""
    longest = max(len(constant.text.encode(errors="replace")) for constant in constants)
    return least if longest + 2 <= least else round_up(longest + 2, STRING_SIZE)


def number(scope: Scope, value: Value, constant: Constant, operator: str) -> tuple[int, str]:
    """The constant as a word, and the C type in which to compare."""
    if isinstance(value.printer, Cgroup) and constant.number is None:
        raise mismatch(
            "a container or pod cannot be compared by name", 'compare the path: cgroup ~ "/kubepods.slice/*"'
        )
    found = scope.number(value, constant)
    signed = value.signed or (found < 0 and value.type == REGISTER)
    if operator != "&" and (found >> 63 == 1 if signed else found < 0):
        raise mismatch(
            f"{constant} is outside the range of {value.type.spelling}, which is {'signed' if signed else 'unsigned'}",
            f"cast the left side, as in .as({'u' if signed else 's'}{8 * value.type.size})",
        )
    return found & U64, "s64" if signed else "u64"


def pattern(value: Value, word: str, prefix: bool) -> list[tuple[int, int]]:
    """For each word of the value: what it must hold, and in which bits."""
    encoded = value.printer.encode(word) if value.printer else None
    if encoded is None:
        raise mismatch(f'"{word}" is no value of {value.type.spelling}')
    if len(encoded) > value.size:
        limit = "comm holds only the first 15 bytes of a name" if value.type == COMM else "the field is shorter"
        raise mismatch(f'"{word}" can never match: {limit}')
    wanted = encoded.removesuffix(b"\0") if prefix else encoded
    contents, masks = (memoryview(raw.ljust(value.size, b"\0")).cast("Q") for raw in (wanted, b"\xff" * len(wanted)))
    return list(zip(contents, masks, strict=True))


def differs(place: str, words: Sequence[tuple[str, str]]) -> str:
    """C that is 0 when the words at `place` fit a pattern."""
    parts = [f"((w[{n}] ^ {bits}) & {mask})" for n, (bits, mask) in enumerate(words)]
    # A few words at a time, or the compiler would load them all first and run out of stack.
    steps = (f"d |= {' | '.join(parts[n : n + 2])};" for n in range(0, len(parts), 2))
    return f"({{ u64 d = 0, *w = (u64 *)WORDS({place}, {8 * len(words)}); {' FINISH(d); '.join(steps)} d; }})"
