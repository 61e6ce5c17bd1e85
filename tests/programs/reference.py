"""How often a program calls each function, by count_calls.c. perfbpfd has no part in this.

A function's calls are the executions of its bodies' first instructions, less those that are no new call: a loop back
to the start, and a wrapper's step into another body. A function is *steady* while all runs give the same number.
"""

import functools
import hashlib
import itertools
import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

from tests.programs.counter import Place, Role
from tests.programs.disassembly import disassemble
from tests.programs.functions import functions_of
from tests.programs.running import INPUTS

_HERE = Path(__file__).parent
_COUNTING_CODE = ("count_calls.c", "counter.py", "disassembly.py", "functions.py", "reference.py", "running.py")
_FIRST_RUNS = 3
# Past the least number of recounts, they go on only for some time.
_LEAST_RECOUNTS, _MOST_RECOUNTS, _RECOUNT_SECONDS = 20, 200, 15
_MOST_HOLDS = 3


class _Places(NamedTuple):
    """Of one function: its bodies' first instructions, and the branches that lead there within one call."""

    entries: list[Place]
    branches: set[Place]


def _has_left_frame(earlier):
    """Whether the instructions that lead straight to a jump take the stack frame down, as before a tail call."""
    straight = itertools.takewhile(lambda instruction: not instruction.is_branch, reversed(earlier))
    return any(instruction.shrinks_stack for instruction in straight)


def _is_no_new_call(instruction, inside, function, code):
    """Whether an instruction of one of a function's symbols leads to the start of a body, within the same call."""
    entered = next((body for body in function.bodies if body.offset == instruction.target), None)
    if entered is None:
        return False
    if inside in function.cold_parts or inside == entered:
        # A loop keeps its frame. A function that ends by calling itself does not.
        return not instruction.is_call and not _has_left_frame(code[inside][: code[inside].index(instruction)])
    if inside.name == entered.name:
        # These are namesakes from two source files.
        return False
    # A call of a clone is recursion. Versions, variants and Go's ABI wrappers may call as well as jump.
    is_clone = any(symbol.suffix not in ("", ".abi0") for symbol in (inside, entered))
    return not (is_clone and instruction.is_call)


class Reference:
    """The counts of one program. `functions` are those that it calls, and `outcome` is that of a plain run."""

    def __init__(self, stage, tracer, cache_folder):
        self._stage, self._tracer = stage, tracer
        self.outcome = stage.run()
        if self.outcome.status != 0 or stage.run() != self.outcome:
            raise RuntimeError(f"{stage.program.name} fails or varies without probes: {self.outcome}")
        self._cache = cache_folder / f"{stage.program.name}-{self._fingerprint()}.json"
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
        """Counts some functions many more times, which shows those that vary seldom, or with the program's speed.

        In each run, threads are held up in a few of the calls, as the kernel or a probe might hold them up.
        """
        deadline = time.monotonic() + _RECOUNT_SECONDS
        for run in range(_MOST_RECOUNTS):
            functions = [function for function in functions if self.calls(function)]
            if not functions or (run >= _LEAST_RECOUNTS and time.monotonic() > deadline):
                break
            slowed = random.sample(functions, min(len(functions), run % (_MOST_HOLDS + 1)))
            self._count(
                functions, {self._places[each].entries[0]: random.randint(1, self.calls(each)) for each in slowed}
            )
        self._save()

    def returns(self, functions):
        """At least how many calls of each function returned. Returns to other files and on moved stacks are missed."""
        entries = {
            function: [place._replace(role=Role.WATCHED) for place in self._places[function].entries]
            for function in functions
        }
        # Of several places for one instruction, the last is taken.
        places = [*self._calling_places(), *(place for places in entries.values() for place in places)]
        results = self._trace({(place.path, place.offset): place for place in places}.values())
        return {function: max(results[place].returned for place in places) for function, places in entries.items()}

    def _calling_places(self):
        """Calls, and then the instructions after them, unless a jump leads there too, as one may after a longjmp."""
        for name, code in self._code.items():
            path = self._stage.files[name]
            targets = {instruction.target for instructions in code.values() for instruction in instructions}
            pairs = [pair for instructions in code.values() for pair in itertools.pairwise(instructions)]
            pairs = [(call, after) for call, after in pairs if call.is_call and after.offset not in targets]
            yield from (Place(path, call.offset, role=Role.CALL) for call, _ in pairs)
            yield from (
                place_of(after, path)._replace(distance=-call.length, role=Role.AFTER_CALL) for call, after in pairs
            )

    def _fingerprint(self):
        program = self._stage.program
        digest = hashlib.sha256(repr((program.command, program.setup, program.environment, program.waits)).encode())
        inputs = sorted(INPUTS.glob("*.*"))
        for path in (*self._stage.files.values(), *inputs, *(_HERE / name for name in _COUNTING_CODE)):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:12]

    def _save(self):
        self._cache.parent.mkdir(parents=True, exist_ok=True)
        partial = self._cache.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(self._counts))
        partial.replace(self._cache)

    def _trace(self, places, **options):
        outcome, results = self._tracer.run(places, **options)
        if outcome != self.outcome:
            raise RuntimeError(f"{self._stage.program.name} runs differently under ptrace: {outcome}")
        return results

    def _called(self, functions):
        entries = {
            function: [Place(self._stage.files[function.file], body.offset) for body in function.bodies]
            for function in functions
        }
        results = self._trace({place for places in entries.values() for place in places}, limit=1)
        return [function for function in functions if any(results[place].executed for place in entries[function])]

    @functools.cached_property
    def _code(self):
        """The instructions of the functions that are called, by the name of their file and by symbol."""
        symbols = {name: set() for name in self._stage.files}
        for function in self.functions:
            symbols[function.file].update(function.bodies + function.cold_parts)
        return {name: disassemble(path, symbols[name]) for name, path in self._stage.files.items()}

    @functools.cached_property
    def _places(self):
        """By function."""
        found = {}
        for function in self.functions:
            code, path = self._code[function.file], self._stage.files[function.file]
            branches = {
                place_of(instruction, path)
                for symbol in function.bodies + function.cold_parts
                for instruction in code[symbol]
                if instruction.target is not None and _is_no_new_call(instruction, symbol, function, code)
            }
            found[function] = _Places([place_of(code[body][0], path) for body in function.bodies], branches)
        return found

    def _count(self, functions, holds=None):
        places = {place for function in functions for some in self._places[function] for place in some}
        results = self._trace(places, holds=holds)
        for function in functions:
            entries, branches = self._places[function]
            calls = sum(results[place].executed for place in entries) - sum(results[place].taken for place in branches)
            if calls not in self._counts[str(function)]:
                self._counts[str(function)].append(calls)


def place_of(instruction, path):
    """An instruction, as the counter takes it."""
    distance = 0 if instruction.target is None else instruction.target - instruction.offset
    return Place(path, instruction.offset, instruction.length if instruction.works_anywhere else 0, distance)
