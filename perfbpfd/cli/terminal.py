"""Output for people. rich sees to pipes, NO_COLOR and the terminal's width."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from perfbpfd.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

STATE_STYLES = {"attached": "green", "waiting": "yellow", "suspended": "yellow", "failed": "red"}
_PIPE_WIDTH = 200


@functools.cache
def console(stderr: bool = False) -> Console:
    """Takes nothing in the text for markup. Into a pipe, it does not squeeze lines into 80 columns."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(content: object, style: str = "") -> Text:
    from rich.text import Text

    return Text(printable(str(content)), style)


def table(*headings: str) -> Table:
    """A heading that starts with > is aligned right."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold", show_header=any(headings))
    for heading in headings:
        right = heading.startswith(">")
        made.add_column(heading.lstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    return made


def show(renderable: object) -> None:
    """Without the spaces that pad a table's lines."""
    with console().capture() as captured:
        console().print(renderable)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextlib.contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and nothing elsewhere. Yields the way to change its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with console(stderr=True).status(text(first)) as status:
        yield lambda step: status.update(text(step))
