"""Bytes from the kernel and words from users, made safe to show."""

from __future__ import annotations

import hashlib


def printable(text: str, keep: str = "") -> str:
    """Escape everything that a terminal or a parser could take for a command."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode() for char in text
    )


def from_c(raw: bytes) -> str:
    """The text before the first NUL. Bytes that are not UTF-8 read as `\\xNN`."""
    return printable(raw.partition(b"\0")[0].decode(errors="backslashreplace"), keep="\n\t")


def digest(*parts: object) -> str:
    """A short name for content, the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
