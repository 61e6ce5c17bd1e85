"""How often a program calls each function, by count_calls.c. perfbpfd has no part in this.

A function's calls are the executions of its bodies' first instructions, less those that are no new call: a jump back
to the start, and a wrapper's step into another body. A function is *steady* while all runs give the same number.
"""

import functools
import hashlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.programs.disassembly import disassemble
from tests.programs.functions import functions_of
from tests.programs.running import INPUTS
from tests.support.daemon import ROOT

FOLDER = ROOT / "build" / "programs" / "counts"
_HERE = Path(__file__).parent
_COUNTING_CODE = ("count_calls.c", "disassembly.py", "functions.py", "reference.py", "running.py")
_FIRST_RUNS = 3
_MOST_RECOUNTS, _MOST_RECOUNT_SECONDS = 60, 15
_NO_LIMIT = 2**62


class Place(NamedTuple):
    """An instruction, as count_calls.c takes it."""

    offset: int
    length: int
    distance: int
    path: Path


@functools.cache
def _counter():
    source = _HERE / "count_calls.c"
    program = FOLDER / f"count_calls-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    if not program.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            subprocess.run(["gcc", "-O2", "-Wall", "-Werror", "-o", f"{scratch}/new", source], check=True)
            Path(scratch, "new").replace(program)
    return program


def _is_no_new_call(instruction, inside, function):
    """Whether an instruction of one of a function's symbols leads to the start of a body, within the same call."""
    entered = next((body for body in function.bodies if body.offset == instruction.target), None)
    if entered is None:
        return False
    if inside in function.cold_parts or inside == entered:
        return not instruction.is_call
    if inside.name == entered.name:
        # These are namesakes from two source files.
        return False
    # A call of a clone is recursion. Versions, variants and Go's ABI wrappers may call as well as jump.
    is_clone = any(symbol.suffix not in ("", ".abi0") for symbol in (inside, entered))
    return not (is_clone and instruction.is_call)


class Reference:
    """The counts of one program. `functions` are those that it calls, and `outcome` is that of a plain run."""

    def __init__(self, stage):
        self._stage = stage
        self.outcome = stage.run()
        if self.outcome.status != 0 or stage.run() != self.outcome:
            raise RuntimeError(f"{stage.program.name} fails or varies without probes: {self.outcome}")
        self._cache = FOLDER / f"{stage.program.name}-{self._fingerprint()}.json"
        known = [function for path in stage.files.values() for function in functions_of(path)]
        # For each function, the different counts that runs have given.
        self._counts = json.loads(self._cache.read_text()) if self._cache.exists() else {}
        if self._counts:
            self.functions = [function for function in known if str(function) in self._counts]
            return
        self.functions = self._called(known)
        self._counts = {str(function): [] for function in self.functions}
        for _ in range(_FIRST_RUNS):
            self._count(self.functions)
        self._save()

    def calls(self, function):
        """The number of calls, or None if the function is not steady."""
        counts = self._counts[str(function)]
        # Each of these functions was called in the run that found it, so a 0 differs from that run.
        return counts[0] if len(counts) == 1 and counts[0] else None

    def recount(self, functions):
        """Counts some functions many more times, which shows those that vary seldom, or with the program's speed."""
        deadline = time.monotonic() + _MOST_RECOUNT_SECONDS
        for _ in range(_MOST_RECOUNTS):
            functions = [function for function in functions if self.calls(function)]
            if not functions or time.monotonic() > deadline:
                break
            self._count(functions)
        self._save()

    def _fingerprint(self):
        program = self._stage.program
        digest = hashlib.sha256(repr((program.command, program.setup, program.environment, program.waits)).encode())
        inputs = (path for path in sorted(INPUTS.iterdir()) if path.stem in program.command + program.setup)
        for path in (*self._stage.files.values(), *inputs, *(_HERE / name for name in _COUNTING_CODE)):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:12]

    def _save(self):
        with tempfile.NamedTemporaryFile("w", dir=FOLDER, delete=False) as file:
            json.dump(self._counts, file)
        Path(file.name).replace(self._cache)

    def _trace(self, places, limit):
        """Runs the program. Returns how often each place was executed, and how often its branch was taken."""
        with tempfile.TemporaryDirectory() as scratch:
            asked, answered = Path(scratch, "places"), Path(scratch, "results")
            asked.write_text("".join(" ".join(map(str, place)) + "\n" for place in places))
            begin = "input" if self._stage.program.waits else "start"
            outcome = self._stage.run([_counter(), asked, answered, str(limit), begin])
            if outcome != self.outcome:
                raise RuntimeError(f"{self._stage.program.name} runs differently under ptrace: {outcome}")
            results = [tuple(map(int, line.split())) for line in answered.read_text().splitlines()]
        return dict(zip(places, results, strict=True))

    def _called(self, functions):
        entries = {
            function: [Place(body.offset, 0, 0, self._stage.files[function.file]) for body in function.bodies]
            for function in functions
        }
        results = self._trace({place for places in entries.values() for place in places}, limit=1)
        return [function for function in functions if any(results[place][0] for place in entries[function])]

    @functools.cached_property
    def _places(self):
        """For each function, its bodies' first instructions, and the branches that lead there within one call."""
        found = {}
        for name, path in self._stage.files.items():
            functions = [function for function in self.functions if function.file == name]
            code = disassemble(path, {symbol for each in functions for symbol in each.bodies + each.cold_parts})
            for function in functions:
                entries = [_place(code[body][0], path) for body in function.bodies]
                branches = {
                    _place(instruction, path)
                    for symbol in function.bodies + function.cold_parts
                    for instruction in code[symbol]
                    if instruction.target is not None and _is_no_new_call(instruction, symbol, function)
                }
                found[function] = entries, branches
        return found

    def _count(self, functions):
        places = {place for function in functions for some in self._places[function] for place in some}
        results = self._trace(places, _NO_LIMIT)
        for function in functions:
            entries, branches = self._places[function]
            calls = sum(results[place][0] for place in entries) - sum(results[place][1] for place in branches)
            if calls not in self._counts[str(function)]:
                self._counts[str(function)].append(calls)


def _place(instruction, path):
    distance = 0 if instruction.target is None else instruction.target - instruction.offset
    return Place(instruction.offset, instruction.length * instruction.works_anywhere, distance, path)
