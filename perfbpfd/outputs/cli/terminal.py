"""Tables, colours and spinners for the commands' output.

The library rich takes care of pipes, NO_COLOR and the terminal's width. It is slow to import, so each function
imports what it needs, and a command that prints only JSON never does.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeState
from perfbpfd.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

STATE_STYLES = {
    ProbeState.ATTACHED: "green",
    ProbeState.WAITING: "yellow",
    ProbeState.SUSPENDED: "yellow",
    ProbeState.FAILED: "red",
}
_PIPE_WIDTH = 200


@functools.cache
def console(stderr: bool = False) -> Console:
    """The console for stdout or stderr. It reads no markup in text, and does not squeeze a pipe into 80 columns."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(content: object, style: str = "") -> Text:
    """Any value as styled text, with its control characters escaped."""
    from rich.text import Text

    return Text(printable(str(content)), style)


def table(*headings: str) -> Table:
    """An empty table without borders. A column whose heading starts with > is aligned to the right."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold", show_header=any(headings))
    for heading in headings:
        right = heading.startswith(">")
        made.add_column(heading.lstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    return made


def show(renderable: object) -> None:
    """Print text or a table, without the spaces that pad the ends of its lines."""
    with console().capture() as captured:
        console().print(renderable)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_styled(line: str, style: str) -> None:
    """Print one line, in a style if it goes to a terminal."""
    if sys.stdout.isatty():
        show(text(line, style))
    else:
        print(printable(line))


@contextlib.contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner while the block runs, if stderr is a terminal. Yields a function that changes its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with console(stderr=True).status(text(first)) as status:
        yield lambda step: status.update(text(step))
