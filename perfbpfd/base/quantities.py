"""Parses numbers, durations and sizes as users write them. Each gives None for text that it does not understand."""

from __future__ import annotations

import re
from fractions import Fraction

# The largest unsigned 64-bit number, and so also the mask for one word.
U64 = (1 << 64) - 1
NANOSECOND = Fraction(1, 10**9)
# The length of each unit of time, in seconds.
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

_BYTES_IN = {"": 1, **{letter: 1000**n for n, letter in enumerate("KMGT", 1)}}
_BYTES_IN |= {f"{letter}I": 1024**n for n, letter in enumerate("KMGT", 1)}

_INTEGER = re.compile(r"([-+]?)(?:0[xX]([0-9a-fA-F]{1,32})|([0-9](?:_?[0-9]){0,39}))")
_DECIMAL = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_DURATION = re.compile(rf"({_DECIMAL}) ?({'|'.join(SECONDS_IN)})")


def integer(text: str) -> int | None:
    """Parse a whole number, decimal or hexadecimal. As in perf, a leading zero does not mean octal."""
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    sign, hexadecimal, decimal = match.groups()
    return int(sign + hexadecimal, 16) if hexadecimal else int(sign + decimal)


def decimal(text: str) -> Fraction | None:
    """Parse a number exactly. It may have a fraction and an exponent."""
    whole = integer(text)
    if whole is not None:
        return Fraction(whole)
    return Fraction(text) if re.fullmatch(_DECIMAL, text) else None


def duration(text: str) -> Fraction | None:
    """Parse a number with a unit of time, such as 1.5ms, into seconds."""
    match = _DURATION.fullmatch(text)
    return Fraction(match[1]) * SECONDS_IN[match[2]] if match else None


def seconds_or_duration(text: str) -> float | None:
    """Parse a duration, or a bare number of seconds from 0."""
    if (seconds := duration(text)) is None:
        seconds = decimal(text)
    return None if seconds is None or seconds < 0 else float(seconds)


def size(text: str) -> int | None:
    """Parse a number of bytes, such as 512MiB or 2G. As in Kubernetes, only a unit with `i` is a power of 1024."""
    match = re.fullmatch(rf"({_DECIMAL}) ?({'|'.join(_BYTES_IN)})B?", text.upper())
    return int(Fraction(match[1]) * _BYTES_IN[match[2]]) if match else None


def signed(word: int) -> int:
    """Read an unsigned 64-bit word as two's complement."""
    return word - (1 << 64) if word >> 63 else word
