"""Runs a program under count_calls.c, which counts the executions of single instructions through ptrace."""

import enum
import subprocess
from pathlib import Path
from typing import NamedTuple

_SOURCE = Path(__file__).parent / "count_calls.c"
_NO_LIMIT = 2**62


class Role(enum.IntEnum):
    PLAIN = 0
    WATCHED = 1
    CALL = 2
    AFTER_CALL = 3


class Place(NamedTuple):
    """An instruction. count_calls.c explains the fields."""

    path: Path
    offset: int
    length: int = 0
    distance: int = 0
    role: Role = Role.PLAIN


class Result(NamedTuple):
    """How often an instruction ran; if it is a branch, was taken; and if it begins a watched function, returned."""

    executed: int
    taken: int
    returned: int


class Tracer:
    """Traces the program of one Stage. count_calls.c is compiled into `folder`, which also takes its files."""

    def __init__(self, stage, folder):
        self._stage = stage
        self._program, self._places, self._results = (folder / name for name in ("count_calls", "places", "results"))
        subprocess.run(["gcc", "-O2", "-Wall", "-Werror", "-o", self._program, _SOURCE], check=True)

    def run(self, places, limit=_NO_LIMIT, holds=None):
        """The Outcome of one run, and each place's Result. `holds` gives some places their `hold_at`."""
        places, holds = list(places), holds or {}
        with self._places.open("w") as file:
            for place in places:
                numbers = place.offset, place.length, place.distance, holds.get(place, 0), place.role.value
                print(*numbers, place.path, file=file)
        begin = "input" if self._stage.program.waits else "start"
        outcome = self._stage.run([self._program, self._places, self._results, str(limit), begin])
        results = [Result(*map(int, line.split())) for line in self._results.read_text().splitlines()]
        return outcome, dict(zip(places, results, strict=False))
