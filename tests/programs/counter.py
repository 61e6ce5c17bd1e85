"""Runs a program under count_calls.c, which counts the executions of single instructions through ptrace."""

import enum
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon import ROOT

FOLDER = ROOT / "build" / "programs" / "counts"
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


@functools.cache
def _program():
    program = FOLDER / f"count_calls-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}"
    if not program.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            subprocess.run(["gcc", "-O2", "-Wall", "-Werror", "-o", f"{scratch}/new", _SOURCE], check=True)
            Path(scratch, "new").replace(program)
    return program


def trace(stage, places, limit=_NO_LIMIT, holds=None):
    """The Outcome of one run, and each place's Result. `holds` has the execution before which a place's thread waits."""
    places, holds = list(places), holds or {}
    lines = (
        f"{place.offset} {place.length} {place.distance} {holds.get(place, 0)} {place.role:d} {place.path}\n"
        for place in places
    )
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "places"), Path(scratch, "results")
        asked.write_text("".join(lines))
        outcome = stage.run([_program(), asked, answered, str(limit), "input" if stage.program.waits else "start"])
        results = [Result(*map(int, line.split())) for line in answered.read_text().splitlines()]
    return outcome, dict(zip(places, results, strict=False))
