"""The oracle's own counter, against callgrind, which works in quite another way."""

import re
from collections import Counter

from tests.programs.catalog import PROGRAMS
from tests.programs.counter import Tracer
from tests.programs.disassembly import disassemble
from tests.programs.functions import functions_of
from tests.programs.reference import place_of
from tests.programs.running import Stage

CALLGRIND = ["valgrind", "--quiet", "--tool=callgrind", "--dump-instr=yes", "--dump-line=no", "--skip-plt=no"]
PLAIN_OUTPUT = ["--compress-pos=no", "--compress-strings=no", "--callgrind-out-file=profile"]


def executions_by_callgrind(stage, path):
    """By address. In a program that GNU ld has made position-independent, that is also the offset in the file."""
    assert stage.run([*CALLGRIND, *PLAIN_OUTPUT]).status == 0
    # The line after a call has the cost of that whole call.
    profile = re.sub(r"^calls=.*\n.*\n", "", (stage.folder / "profile").read_text(), flags=re.MULTILINE)
    found = Counter()
    for part in profile.split("\nob="):
        if part.startswith(f"{path}\n"):
            for address, count in re.findall(r"^(0x[0-9a-f]+) (\d+)$", part, re.MULTILINE):
                found[int(address, 16)] += int(count)
    return found


def test_first_instructions_run_as_often_as_callgrind_says(tmp_path):
    stage = Stage(PROGRAMS["sqlite"], tmp_path / "stage")
    [path] = stage.files.values()
    # callgrind does not know `_init` and `_fini`, which have no size, as parts of the file.
    bodies = {body for function in functions_of(path) for body in function.bodies if body.size}
    places = {place_of(instructions[0], path) for instructions in disassemble(path, bodies).values()}
    _, results = Tracer(stage, tmp_path).run(places)
    expected = executions_by_callgrind(stage, path)
    assert sum(bool(result.executed) for result in results.values()) > 100
    assert {place.offset: result.executed for place, result in results.items()} == {
        place.offset: expected[place.offset] for place in places
    }
