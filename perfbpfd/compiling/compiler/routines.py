"""Routines: functions that a generated program calls, or has the kernel repeat.

bcc compiles only whole functions without calls, so each routine is compiled as a program of its own and the loader
joins them. A program's body has the bodies of its routines after its own, each under a heading.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping

# Generated code calls a routine as it would the helper with this number plus the routine's.
FIRST_ROUTINE_CALL = 0x7F00_0000
_HEADING = re.compile(r"\n/\* The routine (\w+)\. \*/\n")


class Routine(enum.IntEnum):
    """All but the last two are those of the source `request`."""

    TAKE_UP = 0
    DESCRIBE = 1
    STEP = 2
    PARSE = 3
    SEEK = 4
    SCAN = 5
    START = 6
    END = 7
    DROP = 8
    FLUSH = 9
    CONCLUDE = 10
    NOTE = 11
    SQL = 12
    ROUTE = 13


# These are the same for all programs, so a body only has to use their macros in the prelude's folding.h.
_OF_MACROS = {
    Routine.SQL: ("FOLD_SQL(", "RETURN_WHETHER_DONE(fold_sql_step(*(struct folding **)ctx));"),
    Routine.ROUTE: ("FOLD_PATH(", "RETURN_WHETHER_DONE(fold_path_step(*(struct folding **)ctx));"),
}


def with_routines(main: str, routines: Mapping[Routine, str]) -> str:
    """The body of a program that has these routines."""
    return "".join((main, *(f"\n/* The routine {routine.name}. */\n{body}" for routine, body in routines.items())))


def functions_of(body: str) -> dict[Routine | None, str]:
    """The functions that a body consists of. The program's own is under None."""
    main, *rest = _HEADING.split(body)
    functions: dict[Routine | None, str] = {None: main}
    functions.update((Routine[name], text) for name, text in zip(rest[::2], rest[1::2], strict=True))
    return functions | {routine: text for routine, (macro, text) in _OF_MACROS.items() if macro in body}
