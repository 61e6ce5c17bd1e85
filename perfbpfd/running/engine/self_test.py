"""Proving that probes work on this host: a labelled, timed probe by each kind of hook, on calls of our own."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import json
import mmap
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfbpfd.base.errors import Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.host import tiny_binary
from perfbpfd.kernel.syscalls import MACHINE, describe
from perfbpfd.outputs.export.snapshot import ProbeStatus, Snapshot
from perfbpfd.running.engine.engine import Engine

CALLS = 20
_GETPGID = {"x86_64": "__x64_sys_getpgid", "aarch64": "__arm64_sys_getpgid"}


@frozen
class Trial:
    """How one kind of hook did. Unless it could be attached, `reason` and `cause` say why not."""

    source: str
    reason: Reason = Reason.NONE
    cause: str = ""
    # The calls that were recorded under the right label, and the hits that are known to be lost or skipped.
    counted: int = 0
    accounted_for: int = 0
    # Whether the calls' time is above 0, and no longer than it took to make them.
    has_possible_time: bool = False


def _timed(source: str, target: str, until: str | None = None) -> dict[str, Any]:
    return {source: target, "latency": {"until": {source: until}} if until else None}


def _kernel_probes(first_page: int) -> dict[str, dict[str, Any]]:
    """By source. Their hooks are rare ones, so that other processes hardly ever run them."""
    return {
        "kprobe": _timed("kprobe", _GETPGID[MACHINE]),
        "fentry": _timed("fentry", _GETPGID[MACHINE]),
        "syscall": _timed("syscall", "getpgid"),
        "tracepoint": _timed("tracepoint", "task:task_rename", until="signal:signal_generate"),
        "rawtracepoint": _timed("rawtracepoint", "task_rename", until="signal_generate"),
        "perf_event": {
            "perf_event": "page-faults",
            "filter": f"addr == {first_page}",
            "latency": {"key": f"addr + {mmap.PAGESIZE}", "until": {"perf_event": "page-faults", "key": "addr"}},
        },
    }


def _user_probes(path: Path) -> dict[str, dict[str, Any]]:
    function, note = f"{path}:{tiny_binary.FUNCTION}", f"{path}:{tiny_binary.PROVIDER}:{tiny_binary.NOTE}"
    return {
        "uprobe": _timed("uprobe", function),
        "usdt": {"usdt": note, "latency": {"until": {"uretprobe": function}}},
    }


def _configuration(probes: dict[str, dict[str, Any]], name: str) -> str:
    """The probes, for the thread of this name alone. JSON is YAML too."""
    for probe in probes.values():
        probe["filter"] = ", ".join(filter(None, (probe.get("filter"), f'comm == "{name}"')))
        probe["labels"] = ["comm"]
    return json.dumps({"inventory": False, "probes": probes})


def _rename_thread(name: str) -> None:
    Path("/proc/thread-self/comm").write_text(name)


def _make_calls(name: str, pages: mmap.mmap, user_function: Callable[[], object] | None) -> float:
    """In a thread of its own: pass each probe's two ends CALLS times. Returns how many seconds that took."""
    _rename_thread(name)
    began = time.monotonic()
    for _ in range(CALLS):
        os.getpgid(0)
        _rename_thread(name)
        # Processes ignore this signal unless they ask for it.
        signal.pthread_kill(threading.get_ident(), signal.SIGURG)
        pages.madvise(mmap.MADV_DONTNEED)
        pages[0] = pages[mmap.PAGESIZE] = 1
        if user_function:
            user_function()
    return time.monotonic() - began


def _trial(probe: ProbeStatus, snapshot: Snapshot, name: str, seconds: float) -> Trial:
    metric = f"perfbpfd_{probe.name}_seconds"
    return Trial(
        probe.name,
        probe.reason,
        probe.cause,
        counted=round(snapshot.value(f"{metric}_count", comm=name)),
        accounted_for=sum(probe.lost.values()) + probe.books.get("missed", 0),
        has_possible_time=0 < snapshot.value(f"{metric}_sum", comm=name) <= seconds,
    )


def self_test() -> list[Trial]:
    """Compile, load, fire and remove the probes. Raises HostError if none could run here."""
    name = f"doctor-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        pages = stack.enter_context(mmap.mmap(-1, 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE))
        probes = _kernel_probes(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        user_function, untried = None, []
        try:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perfbpfd-")), "trial.so")
            user_function = stack.enter_context(tiny_binary.tiny_binary(path, MACHINE))
            probes |= _user_probes(path)
        except OSError as error:
            cause = f"not tried, for lack of a file to run: {describe(error)}\nset TMPDIR to a folder without noexec"
            untried = [Trial(source, Reason.UNSUPPORTED, cause) for source in _user_probes(Path())]
        engine = stack.enter_context(Engine())
        engine.apply(_configuration(probes, name))
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            seconds = thread.submit(_make_calls, name, pages, user_function).result()
        snapshot = engine.snapshot()
        return [*(_trial(probe, snapshot, name, seconds) for probe in snapshot.probes), *untried]
