"""Numbers and durations as users write them."""

from __future__ import annotations

import re
from fractions import Fraction

U64 = (1 << 64) - 1
NANOSECOND = Fraction(1, 10**9)
SECONDS_IN = {
    "ns": NANOSECOND,
    "us": Fraction(1, 10**6),
    "µs": Fraction(1, 10**6),
    "ms": Fraction(1, 1000),
    "s": Fraction(1),
    "m": Fraction(60),
    "h": Fraction(3600),
    "d": Fraction(86400),
}

_INTEGER = re.compile(r"([-+]?)(?:0[xX]([0-9a-fA-F]{1,32})|([0-9](?:_?[0-9]){0,39}))")
_DECIMAL = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_DURATION = re.compile(rf"({_DECIMAL}) ?({'|'.join(SECONDS_IN)})")


def integer(text: str) -> int | None:
    """Decimal or hexadecimal. As in perf, a leading zero does not mean octal."""
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    sign, hexadecimal, decimal = match.groups()
    return int(sign + hexadecimal, 16) if hexadecimal else int(sign + decimal)


def decimal(text: str) -> Fraction | None:
    whole = integer(text)
    if whole is not None:
        return Fraction(whole)
    return Fraction(text) if re.fullmatch(_DECIMAL, text) else None


def duration(text: str) -> Fraction | None:
    """Seconds, from a number with its unit."""
    match = _DURATION.fullmatch(text)
    return Fraction(match[1]) * SECONDS_IN[match[2]] if match else None


def signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word
