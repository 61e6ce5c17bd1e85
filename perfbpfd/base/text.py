"""Helpers for text: making what the kernel or a user wrote safe to show, and naming content by a hash."""

from __future__ import annotations

import hashlib


def printable(text: str, keep: str = "") -> str:
    """Escape every character that a terminal or a parser could take for a command, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode() for char in text
    )


def from_c(raw: bytes) -> str:
    """Decode a C string: the text before the first NUL. Bytes that are not UTF-8 read as `\\xNN`."""
    return printable(raw.partition(b"\0")[0].decode(errors="backslashreplace"), keep="\n\t")


def digest(*parts: object) -> str:
    """A short hash of the parts, the same in every process.

    Stored names are made with it, so its results must never change. It hashes `repr`: pass only values whose
    `repr` is fixed, such as strings, bytes, numbers, and tuples of them.
    """
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
