"""The time and the memory of `perfbpfd check`, for one probe that reads an argument by its name in libc's DWARF."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.results import NoFigure, Row, expect
from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import PERFBPFD

LIBC = f"/usr/lib/{MACHINE}-linux-gnu/libc.so.6"
TRIES = 5
MOST_SECONDS, MOST_MEGABYTES = 2, 200
_READER = "perfbpfd.host.elf.server"


@contextlib.contextmanager
def _checking(configuration: Path) -> Iterator[subprocess.Popen[str]]:
    """Yields the process, and then waits for it to succeed."""
    command = [*PERFBPFD, "check", "--config", str(configuration)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as check:
        yield check
        output, _ = check.communicate()
    if check.returncode:
        raise NoFigure(f"`check` failed; is libc6-dbg installed?\n{output}")


def _seconds(configuration: Path) -> float:
    began = time.perf_counter()
    with _checking(configuration):
        pass
    return time.perf_counter() - began


def _peak_megabytes(configuration: Path) -> float:
    """The peak of `check` plus that of its reader of binaries. The kernel keeps each only while its process lives."""
    peaks: dict[str, int] = {}
    with _checking(configuration) as check:
        while check.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                children = psutil.Process(check.pid).children()
                readers = [child.pid for child in children if _READER in " ".join(child.cmdline())]
                for role, pid in [("check", check.pid), *(("reader", pid) for pid in readers)]:
                    if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
                        peaks[role] = max(peaks.get(role, 0), int(found[1]) * 1024)
    expect("the processes that were measured", sorted(peaks), ["check", "reader"])
    return sum(peaks.values()) / 1e6


def measure(folder: Path) -> Iterator[Row]:
    # The copy's build id leads to the debug file of libc6-dbg.
    probe = {"uprobe": f"{shutil.copy(LIBC, folder)}:malloc", "sum": "args.bytes"}
    configuration = folder / "typed.yaml"
    configuration.write_text(json.dumps({"inventory": False, "probes": {"allocated": probe}}))
    seconds = min(_seconds(configuration) for _ in range(TRIES))
    megabytes = max(_peak_megabytes(configuration) for _ in range(TRIES))
    yield Row("`check` of a typed probe on libc", "s", {"perfbpfd": seconds}, str(MOST_SECONDS), MOST_SECONDS)
    yield Row("its peak memory, with its reader", "MB", {"perfbpfd": megabytes}, str(MOST_MEGABYTES), MOST_MEGABYTES)
