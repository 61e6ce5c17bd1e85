"""C that finds the first route that a path fits."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.compiling.compiler.emit.writer import Writer, literal
from perfbpfd.probes.language.routes import ALL_THE_REST, Segments, hash_of


def _fits(room: str, route: Segments) -> str:
    slashes, is_prefix = len(route) - 1, route[-1] == ALL_THE_REST
    tests = [f"SLASHES({room}) >= {slashes}" if is_prefix else f"SLASHES({room}) == {slashes} && IS_WHOLE_PATH({room})"]
    for number, segment in enumerate(route[:-1] if is_prefix else route):
        tests.append(f"SEGMENT({room}, {number}) " + ("!= 0" if segment is None else f"== {literal(hash_of(segment))}"))
    return " && ".join(tests)


def emit_route_number(out: Writer, room: str, routes: Sequence[Segments]) -> str:
    """The number of the route, from 1, or else 0. FOLD_PATH must have put the path's segments into the room."""
    number = out.variable("0")
    with out.block("do"):
        for position, route in enumerate(routes, start=1):
            # Otherwise the compiler keeps each segment for the next route, and runs out of stack.
            out.add(f"FINISH({number});", f"if ({_fits(room, route)}) {{ {number} = {position}; break; }}")
    out.add("while (0);")
    return out.variable(f"SETTLE({number})")
