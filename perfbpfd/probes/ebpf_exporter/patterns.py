"""Regular expressions as Go reads them, for Python's `re`."""

from __future__ import annotations

import functools
import re
import warnings

from perfbpfd.base.errors import Problem

_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r"\t ", "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r"\t-\r ",
    "upper": "A-Z", "word": r"\w", "xdigit": "0-9A-Fa-f",
}  # fmt: skip
# A quoted run, an escape, a class, the opening of a named group, a count that Go takes as text, or the end.
_PART = re.compile(r"\\Q.*?(?:\\E|\Z)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\(\?<(?=\w)|\{,|\$", re.DOTALL)
_MULTILINE_FLAG = re.compile(r"\(\?[isU]*m")


def _translated(part: str, is_multiline: bool) -> str:
    if part.startswith("\\Q"):
        return re.escape(part[2:].removesuffix("\\E"))
    if part.startswith("["):
        return re.sub(r"\[:(\w+):\]", lambda found: _NAMED_CLASSES.get(found[1], found[0]), part)
    # Python's $ also matches before a last newline.
    return {"\\z": "\\Z", "(?<": "(?P<", "{,": r"\{,", "$": "$" if is_multiline else "\\Z"}.get(part, part)


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> re.Pattern[str]:
    """Raises Problem for what is no expression, or would not mean the same here."""
    is_multiline = _MULTILINE_FLAG.search(pattern) is not None
    try:
        with warnings.catch_warnings():
            # Python warns of what it takes otherwise than other dialects, such as a class within a class.
            warnings.simplefilter("error")
            return re.compile(_PART.sub(lambda part: _translated(part[0], is_multiline), pattern), re.ASCII)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        hint = r"of Go's syntax, \p classes, \x{...}, (?U) and flags after the start are not supported"
        raise Problem(f'cannot use the regexp "{pattern:.100}": {error}', hint) from None
