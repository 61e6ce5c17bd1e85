"""Regular expressions with Go's syntax and results, matched in time that is linear in the text.

Traced processes supply the text, and Python's `re` can take exponential time. So `re` tests only one character or
position at a time here, and the search never tries the same step of an expression twice at the same position.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

from perfbpfd.base.errors import Problem

# A step tests the text, or jumps by each of some distances in order of preference, or notes where a group lies.
Step = re.Pattern[str] | tuple[int, ...] | str
_GROUP_START, _GROUP_END = "(", ")"
_MOST_STEPS = 5000

_CLASSES = {
    "[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:ascii:]": r"\x00-\x7f", "[:blank:]": r"\t ",
    "[:cntrl:]": r"\x00-\x1f\x7f", "[:digit:]": "0-9", "[:graph:]": "!-~", "[:lower:]": "a-z", "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~", "[:space:]": r"\t-\r ", "[:upper:]": "A-Z", "[:word:]": "0-9A-Za-z_",
    "[:xdigit:]": "0-9A-Fa-f", r"\d": "0-9", r"\D": "^0-9", r"\s": r"\t\n\f\r ", r"\S": r"^\t\n\f\r ",
    r"\w": "0-9A-Za-z_", r"\W": "^0-9A-Za-z_",
}  # fmt: skip
_POSITIONS = {r"\A": r"\A", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?!(?a:\b))", "^": "(?m:^)", "$": "(?m:$)"}
_COUNTS = {"*": ("0", ""), "+": ("1", ""), "?": ("0", "1")}

_CHARACTER = r"\\x\{[0-9A-Fa-f]{1,8}\}|\\x[0-9A-Fa-f]{2}|\\[0-7]{2,3}|\\.|[^\\]"
_CLASS_MEMBER = re.compile(rf"(\[:\^?\w+:\]|\\[dDsSwW])|({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)"
    r"|\[(?P<negated>\^?)(?P<members>(?:\]|(?!\]))(?:\[:\^?\w+:\]|\\.|(?!\[:\^?\w+:\])[^\]\\])*)(?P<closed>\]?)"
    r"|\(\?(?P<on>[imsU]*)(?:-(?P<off>[imsU]+))?(?:(?P<opens>:)|\))|(?P<capture>\((?:\?P?<\w+>)?)"
    r"|(?P<repeat>[*+?]|\{(?:0|[1-9][0-9]*)(?:,(?:0|[1-9][0-9]*)?)?\})(?P<lazy>\??)"
    rf"|{_CHARACTER}|.",
    re.DOTALL,
)


def _character(text: str) -> str:
    """A character or its escape, as `re` writes it."""
    if text.startswith("\\x") and text != "\\x":
        return re.escape(chr(int(text[2:].strip("{}"), 16)))
    if re.fullmatch(r"\\(0|[0-7]{2,3})", text):
        return re.escape(chr(int(text[1:], 8)))
    if re.fullmatch(r"\\[afnrtv]", text):
        return text
    if re.fullmatch(r"\\[0-9A-Za-z]?", text):
        raise ValueError(f"{text} is not supported")
    return re.escape(text[-1])


def _class(members: str, is_negated: bool) -> str:
    """What stands between brackets, as an expression of `re` for one character."""
    choices = []
    for name, first, last in _CLASS_MEMBER.findall(members):
        if name and name not in _CLASSES:
            raise ValueError(f"{name} is not supported")
        choices.append(f"[{_CLASSES[name]}]" if name else f"[{_character(first)}-{_character(last or first)}]")
    return f"(?!{'|'.join(choices)})(?s:.)" if is_negated else "|".join(choices)


def _tests(token: re.Match[str], flags: set[str]) -> list[Step]:
    """The steps for a token that stands for characters or for a position."""
    if token["quoted"] is not None:
        sources = list(map(re.escape, token["quoted"]))
    elif token["members"] is not None:
        if not token["closed"]:
            raise ValueError("a [ is not closed")
        sources = [_class(token["members"], bool(token["negated"]))]
    elif token[0] in _CLASSES:
        sources = [_class(token[0], is_negated=False)]
    elif token[0] in _POSITIONS:
        position = token[0] if "m" in flags else {"^": r"\A", "$": r"\z"}.get(token[0], token[0])
        return [re.compile(_POSITIONS[position])]
    else:
        sources = ["." if token[0] == "." else _character(token[0])]
    return [re.compile(f"(?{''.join(flags - {'U'})}:{source})") for source in sources]


def _may_match_nothing(steps: list[Step]) -> bool:
    """Whether some way through the steps takes no character."""
    reached = {0}
    for index, step in enumerate(steps):
        if index in reached and (not isinstance(step, re.Pattern) or step.pattern in _POSITIONS.values()):
            reached.update(index + distance for distance in (step if isinstance(step, tuple) else [1]))
    return len(steps) in reached


def _repeated(steps: list[Step], count: str, is_lazy: bool) -> list[Step]:
    """`steps` as often as a count such as `*` or `{2,5}` says."""
    bounds = _COUNTS.get(count) or count.strip("{}").split(",")
    least, most = int(bounds[0]), int(bounds[-1] or bounds[0])
    if least > most or most * max(len(steps), 1) > _MOST_STEPS:
        raise ValueError(f"the count {count} is wrong or too large")

    def choice(again: int, onward: int) -> Step:
        return (onward, again) if is_lazy else (again, onward)

    if not bounds[-1]:
        # The shape of a loop decides which match wins where loops are nested. These are the shapes that Go makes.
        if not least and not _may_match_nothing(steps):
            return [choice(1, len(steps) + 2), *steps, (-len(steps) - 1,)]
        loop = steps * max(least, 1) + [choice(-len(steps), 1)]
        return loop if least else [choice(1, len(loop) + 1), *loop]
    whole = steps * least
    for left in range(most - least, 0, -1):
        whole += [choice(1, left * (len(steps) + 1)), *steps]
    return whole


def _either(first: list[Step], second: list[Step]) -> list[Step]:
    return [(1, len(first) + 2), *first, (len(second) + 1,), *second]


def _parse(tokens: Iterator[re.Match[str]], flags: set[str]) -> list[Step]:
    """The steps for the tokens up to the `)` of this group, or up to the end."""
    branches: list[list[list[Step]]] = [[]]
    follows_count = False
    for token in itertools.takewhile(lambda token: token[0] != ")", tokens):
        items = branches[-1]
        if token[0] == "|":
            branches.append([])
        elif token["repeat"]:
            if follows_count or not items:
                raise ValueError(f"{token[0]} has nothing to repeat")
            items.append(_repeated(items.pop(), token["repeat"], is_lazy=bool(token["lazy"]) != ("U" in flags)))
        elif token["capture"]:
            items.append([_GROUP_START, *_parse(tokens, flags), _GROUP_END])
        elif token["on"] is not None:
            new_flags = flags.union(token["on"]).difference(token["off"] or "")
            if token["opens"]:
                items.append(_parse(tokens, new_flags))
            else:
                flags = new_flags
        else:
            items += ([test] for test in _tests(token, flags))
        follows_count = bool(token["repeat"])
        if sum(map(len, itertools.chain(*branches))) + 2 * len(branches) > _MOST_STEPS:
            raise ValueError("it is too large")
    return functools.reduce(_either, (list(itertools.chain(*items)) for items in branches))


class Regexp:
    """A compiled expression. Raises ValueError or re.error for a wrong one."""

    def __init__(self, pattern: str) -> None:
        tokens = list(_TOKEN.finditer(pattern))
        depths = [0, *itertools.accumulate(bool(it["capture"] or it["opens"]) - (it[0] == ")") for it in tokens)]
        if min(depths) or depths[-1]:
            raise ValueError("its parentheses do not pair up")
        self.groups = sum(bool(token["capture"]) for token in tokens)
        steps = _parse(iter(tokens), set())
        self._steps = steps if self.groups else [_GROUP_START, *steps, _GROUP_END]

    def search(self, text: str) -> str | None:
        """What the only group has in the first match, or without a group the whole match. None if there is none."""
        steps = self._steps
        tried = bytearray(len(steps) * (len(text) + 1))
        # The ways that are left to try, the best last: a step, a position in the text, and the group's bounds so far.
        ways = [(0, position, 0, 0) for position in range(len(text), -1, -1)]
        while ways:
            index, position, start, end = ways.pop()
            while index < len(steps) and not tried[attempt := position * len(steps) + index]:
                tried[attempt] = True
                step = steps[index]
                if isinstance(step, tuple):
                    ways += [(index + distance, position, start, end) for distance in reversed(step)]
                    break
                if isinstance(step, str):
                    start, end = (position, end) if step == _GROUP_START else (start, position)
                elif found := step.match(text, position):
                    position = found.end()
                else:
                    break
                index += 1
            if index == len(steps):
                return text[start:end]
        return None


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> Regexp:
    """Raises Problem for what is no expression, or would not mean the same here."""
    try:
        return Regexp(pattern)
    except (ValueError, re.error, OverflowError, RecursionError) as error:
        hint = r"write it in Go's syntax, but without \p classes and [:^name:]"
        raise Problem(f'cannot use the regexp "{pattern:.100}": {getattr(error, "msg", error)}', hint) from None
