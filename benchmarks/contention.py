"""The run time of a program while two CPUs count into one series.

The kernel's own timing of programs is a switch for the whole host. So two more uprobes on the same function
read the clock, just before the program and just after it.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import NoFigure, Row, expect
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.generated import source_of
from perfbpfd.compiling.loaders.toolchain import run_bcc
from perfbpfd.host.elf.answers import Needs
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.kprobe_pmu import open_uprobe

TURNS, CALLS, RACES, TRIES = 20, 1000, 5, 7
MOST_RACES = 200

# Each CPU has two cache lines: the start, the sum of the times, their number, and the stops that had no start.
_CPUS, _WORDS = 1024, 16
_OWN = f"u64 *own = (u64 *)THE_ARENA + (cpu_number() & {_CPUS - 1}) * {_WORDS};"
_START = _OWN + "own[0] = now(); return 0;"
# A time over 5 us holds an interrupt.
_STOP = (
    f"u64 ended = now(); {_OWN} u64 took = ended - own[0];"
    "if (!own[0]) own[3]++; else if (took < 5000) { own[1] += took; own[2]++; } own[0] = 0; return 0;"
)

# While it is entered, a tool counts the calls. It yields the check of its count.
Tool = AbstractContextManager[Callable[[int], None]]


@functools.cache
def _opener(program: Path) -> Callable[[], Handle]:
    facts = Facts()
    [function] = facts.binary(facts.copies(str(program))[0]).functions("site0", Needs(), most=1).found
    return functools.partial(open_uprobe, str(program), function.offset)


@functools.cache
def _stopwatch() -> list[Bytecode]:
    functions = run_bcc(source_of((_START, _STOP)))[0]["functions"]
    return [Bytecode(bytes.fromhex(functions[name])) for name in ("p0", "p1")]


def _nanoseconds(program: Path, tool: Tool) -> float:
    with contextlib.ExitStack() as stack:
        times = bpf.Map.create(bpf.MapSpec("times", bpf.MAP_ARRAY, 4, 8 * _WORDS * _CPUS, 1), 1)
        stack.enter_context(times.handle)
        start, stop = (bytes(code.patched({0: times.handle.fd})) for code in _stopwatch())
        # The uprobes of a function run from the newest to the oldest.
        stack.enter_context(tools.hooked(_opener(program), stop, "stopwatch"))
        check = stack.enter_context(tool)
        stack.enter_context(tools.hooked(_opener(program), start, "stopwatch"))
        means = []
        for races in range(1, MOST_RACES + 1):
            times.update(bytes(4), bytes(times.value_size))
            [[together]] = workload.run(program, "race", TURNS, CALLS)
            words = memoryview(times.lookup(bytes(4)) or b"").cast("Q")
            total, count, unstarted = (sum(words[n::_WORDS]) for n in (1, 2, 3))
            expect("stops that ran before their start", unstarted, 0)
            if together >= 0.8 * TURNS:
                means.append(total / count)
            if len(means) == RACES:
                check(races * TURNS * CALLS * 2)
                return statistics.median(means)
    raise NoFigure("two CPUs were too seldom free at once; try again on a quieter machine")


@contextlib.contextmanager
def _empty(program: Path) -> Iterator[Callable[[int], None]]:
    with tools.empty_program(_opener(program)):
        yield lambda calls: None


@contextlib.contextmanager
def _perfbpfd(program: Path, labelled: bool) -> Iterator[Callable[[int], None]]:
    probe = {"uprobe": f"{program}:site0", **({"labels": {"key": "arg0"}} if labelled else {})}
    with tools.perfbpfd(program.parent, {"calls": probe}) as daemon:
        yield functools.partial(tools.expect_books, daemon, "calls")


@contextlib.contextmanager
def _bpftrace(program: Path, labelled: bool) -> Iterator[Callable[[int], None]]:
    with tools.bpftrace(f"uprobe:{program}:site0 {{ @{'[arg0]' * labelled} = count(); }}") as peer:
        yield lambda n: expect("bpftrace's count", tools.bpftrace_maps(peer)["@"], {"0": n} if labelled else n)


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    for labelled in (False, True):
        costs: dict[str, list[float]] = {"perfbpfd": [], "bpftrace": []}
        # In turns, since the machine drifts.
        for _ in range(TRIES):
            for name, tool in (("perfbpfd", _perfbpfd), ("bpftrace", _bpftrace)):
                floor = _nanoseconds(program, _empty(program))
                costs[name].append(_nanoseconds(program, tool(program, labelled)) - floor)
        figures = {name: float(round(statistics.median(each))) for name, each in costs.items()}
        kind, target = ("labelled", ("10", 10)) if labelled else ("no labels", ("", None))
        yield Row(f"two CPUs on one series, {kind}", "ns per hit", figures, *target)
