"""What the kernel or a user wrote: making it safe to show, and telling a glob from a name."""

from __future__ import annotations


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


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")
