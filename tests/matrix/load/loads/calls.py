"""Loads of system calls that fail, and of waits on futexes."""

from collections import Counter

from tests.matrix.load import programs
from tests.matrix.load.registry import load
from tests.matrix.load.rows import between, seconds
from tests.matrix.load.tools import own_calls, stress_ng, traced
from tests.matrix.load.units import FIRST_CPU, LAST_CPU

OPENS = ("open", "creat", "openat", "openat2")
OPEN_HOW_SIZE = 24
FUTEX_RESULTS = {None: "woken", "ETIMEDOUT": "timeout"}
OWN = "the program"


def _is_open(call):
    """An openat2 whose struct open_how has a wrong size is outside the definition of failed_opens."""
    return call.name in OPENS and (call.name != "openat2" or call.arguments.endswith(f", {OPEN_HOW_SIZE}"))


def _is_futex_wait(call):
    return call.name == "futex_waitv" or (call.name == "futex" and "FUTEX_WAIT" in call.arguments)


@load("syscall_errors", "failed_opens")
def traced_calls(rig):
    """strace cannot tell which interrupted calls the program sees fail, so EINTR is left to `failed_calls`."""
    unit = rig.unit("stress", cpus=LAST_CPU)
    files = "--open 1 --open-ops 100 --open-max 32 --access 1 --access-ops 1"
    calls = traced(unit, *stress_ng(f"{files} --get 1 --get-ops 1"))
    ours = rig.growth()

    failed = [call for call in calls if call.result == -1 and call.error != "EINTR"]
    errors = ours.by("syscall_errors_total", "syscall", "error", unit=unit.name)
    errors = {(name, error): count for (name, error), count in errors.items() if error != "EINTR"}
    true = Counter((call.name, call.error) for call in failed)
    yield ours.row("syscall_errors", "errors by call and error", errors, true, "strace")

    true = Counter(call.error for call in failed if _is_open(call))
    yield ours.row(
        "failed_opens", "opens by error", ours.by("failed_opens_total", "error", unit=unit.name), true, "strace"
    )


@load("futex_wait")
def traced_futexes(rig):
    """stress-ng kills its waiter in the end. strace cannot tell how far its last call got, hence the bounds."""
    unit = rig.unit("stress", cpus=LAST_CPU)
    calls = traced(unit, *stress_ng("--futex 1 --futex-ops 50"), only="futex,futex_waitv")
    ours = rig.growth()
    # With EAGAIN, the thread did not have to wait.
    waits = [call for call in calls if _is_futex_wait(call) and call.error != "EAGAIN"]
    ended = Counter(FUTEX_RESULTS.get(call.error, "interrupted") for call in waits if call.result is not None)
    cut_short = len(waits) - ended.total()
    true = {result: between(ended[result], ended[result] + cut_short) for result in ("woken", "timeout", "interrupted")}
    yield ours.row(
        "futex_wait", "waits by result", ours.by("futex_wait_seconds_count", "result", unit=unit.name), true, "strace"
    )


@load("syscall_errors", "failed_opens")
def failed_calls(rig):
    units = {kind: rig.unit(kind) for kind in (*programs.KINDS, "io_uring")}
    opens = {kind: own_calls(units[kind], kind, "opens", 50)[0] for kind in programs.KINDS}
    interrupted = {kind: own_calls(units[kind], kind, "interruptions", 3)[0] for kind in programs.KINDS}
    ring_failures = int(units["io_uring"].run(programs.ring_opens(), 50, rig.folder / "new"))
    ours = rig.growth()

    def failed_opens(kind):
        """Without ENOENT, which the loader gets as it looks for libraries."""
        errors = ours.by("failed_opens_total", "error", unit=units[kind].name)
        return {error: count for error, count in errors.items() if error != "ENOENT"}

    yield ours.row("failed_opens", "opens, io_uring", failed_opens("io_uring"), {"ENOTDIR": ring_failures}, OWN)
    for kind in programs.KINDS:
        yield ours.row(
            "failed_opens", f"opens, {kind}", failed_opens(kind), {"ENOTDIR": sum(opens[kind].values())}, OWN
        )
        for error, true in (("ENOTDIR", opens[kind]), ("EINTR", interrupted[kind])):
            errors = ours.by("syscall_errors_total", "syscall", error=error, unit=units[kind].name)
            yield ours.row("syscall_errors", f"{error} by call, {kind}", errors, true, OWN)


@load("futex_wait")
def futexes(rig):
    units = {kind: rig.unit(kind, cpus=FIRST_CPU) for kind in programs.KINDS}
    made = {kind: own_calls(unit, kind, "futexes", 4) for kind, unit in units.items()}
    ours = rig.growth()
    for kind, (calls, waited) in made.items():
        count, total = (ours.value(f"futex_wait_seconds_{part}", unit=units[kind].name) for part in ("count", "sum"))
        yield ours.row("futex_wait", f"waits, {kind}", count, sum(calls.values()), OWN)
        yield ours.row(
            "futex_wait", f"time, {kind}", total, seconds(waited), OWN, most_per_hit=waited / sum(calls.values())
        )


@load("lock_wait")
def locks(rig):
    """Each contended lock is taken after one wait. Waits on a condition variable or a semaphore must not count."""
    rounds = {"mutexes": 6, "rwlocks": 2, "idling": 3}
    units = {
        (kind, step): rig.unit(f"{kind}-{step}", profiled=True, cpus=FIRST_CPU)
        for kind in programs.KINDS
        for step in rounds
    }
    made = {(kind, step): own_calls(unit, kind, step, rounds[step]) for (kind, step), unit in units.items()}
    ours = rig.growth()
    for kind in programs.KINDS:
        counts, totals = (
            {step: ours.value(f"lock_wait_seconds_{part}", unit=units[kind, step].name) for step in rounds}
            for part in ("count", "sum")
        )
        contended = {step: made[kind, step] for step in ("mutexes", "rwlocks")}
        true = {step: sum(calls.values()) for step, (calls, _) in contended.items()}
        yield ours.row("lock_wait", f"waits by kind of lock, {kind}", counts, true, OWN)
        true = seconds({step: waited for step, (_, waited) in contended.items()})
        yield ours.row("lock_wait", f"time by kind of lock, {kind}", totals, true, OWN, most_per_hit=0.2)
