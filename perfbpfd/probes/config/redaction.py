"""Keeps passwords, hashes and keys out of messages.

A slip can put a secret anywhere in a file: in a key, in a path, in a tag. So nothing tries to pick the secrets out.
Problems in a file that may hold one repeat none of its text, and give only the line, our own key names and a remedy.
"""

from __future__ import annotations

import re

from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import RedactableProblem, UnexpectedValue

_SIGNS_OF_SECRETS = re.compile(
    r"""
      basic.?auth.?user | (tls|http).?server.?config    # the sections of a web configuration, however they are spelt
    | \$(2[abxy]|apr1|[156y])\$ | \{SHA\}               # the hashes that htpasswd makes
    | -----BEGIN
    """,
    re.VERBOSE | re.IGNORECASE,
)
_COMMENT_LINE = re.compile(r"^[ \t]*#[^\r\n]*", re.MULTILINE)


def shows_signs_of_secrets(text: str) -> bool:
    """Whether the text seems to hold part of a web configuration, a password's hash, or a key."""
    return bool(_SIGNS_OF_SECRETS.search(_COMMENT_LINE.sub("", text)))


def redacted(problem: Problem, remedy: str) -> Problem:
    """The same problem in our own words only. One that cannot say which of its words are ours loses them all.

    `remedy` becomes the hint if a value has the wrong form, or if the problem's own hints cannot be kept.
    """
    if isinstance(problem, RedactableProblem):
        needs_remedy = isinstance(problem, UnexpectedValue) and not problem.hints
        return RedactableProblem(problem.redacted, *([remedy] if needs_remedy else problem.hints), place=problem.place)
    message = "this is not understood; the text is not shown, as the file may hold passwords or keys"
    return RedactableProblem(message, remedy, place=problem.place)
