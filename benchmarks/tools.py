"""Starting and stopping the tools that are compared, and the empty program that is their floor."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import NoFigure, expect
from perfbpfd.attach import attach
from perfbpfd.compiling.loaders import toolchain
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from tests.support.daemon import ROOT, Daemon, fronts_of, wait_for

# The meta-package of a kernel that has multi-links, and reports what a map really takes.
NEWER_KERNEL = "linux-image-6.12-amd64"
# The options for a guest in which a nanosecond is an instruction.
COUNTING_GUEST = ("--kernel", NEWER_KERNEL, "--host-compiler", "--icount")
PEERS = Path(__file__).resolve().parent / "peers"
# r0 = 0; exit
_EMPTY_PROGRAM = struct.pack("=B7xB7x", 0xB7, 0x95)
_CPU_CLOCK_OF_SCHEDULER = 2
_RESTING_SECONDS, _RESTING_SHARE = 3, 0.01
_BPFTRACE = ("bpftrace", "-q")
# Its own greeting comes before it attaches; what a probe prints comes after.
_SAY_READY = 'interval:ms:10 /!@ready/ { @ready = 1; printf("ready\\n"); } '

Probes = dict[str, dict[str, Any]]


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads, living and dead. /proc has this only in ticks."""
    return time.clock_gettime(~pid << 3 | _CPU_CLOCK_OF_SCHEDULER)


def busy_seconds() -> float:
    """A clock that stands still while the one CPU of a guest is idle. The guest's own leaps ahead then."""
    idle = re.findall(r"_sleeptime *: (\d+)", Path("/proc/timer_list").read_text())
    return time.monotonic() - sum(map(int, idle)) / 1e9


def megabytes(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def with_front(measure: Callable[[int], float], pid: int) -> float:
    """What a daemon and its front take together."""
    [front] = fronts_of(pid)
    return measure(pid) + measure(front.pid)


def in_guest(module: str, program: Path, *options: str) -> None:
    """Run one of our modules on a workload. What it leaves in $OUT appears beside the workload."""
    job = [sys.executable, "-m", f"benchmarks.{module}", str(program)]
    guest = [str(ROOT / "scripts/guest"), *options, "--out", str(program.parent)]
    if status := subprocess.call([*guest, "--", *job], cwd=ROOT, stdout=sys.stderr):
        raise NoFigure(f"its guest ended with status {status}; see the lines above, and run this measurement again")


@contextlib.contextmanager
def hooked(open_event: Callable[[], Handle], code: bytes, name: str) -> Iterator[Handle]:
    with bpf.load_program(bpf.PROG_KPROBE, code, name) as program, attach(open_event, program):
        yield program


def empty_program(open_event: Callable[[], Handle]) -> contextlib.AbstractContextManager[Handle]:
    return hooked(open_event, _EMPTY_PROGRAM, "empty")


def _configuration(probes: Probes, **top: object) -> str:
    return json.dumps({"inventory": False, **top, "probes": probes})


def perfbpfd(folder: Path, probes: Probes, wait: bool = True, **top: object) -> Daemon:
    """Daemons in one folder share a cache."""
    return Daemon(folder, _configuration(probes, **top), "--cache-dir", folder / "cache", wait=wait)


def reload(daemon: Daemon, probes: Probes, **top: object) -> None:
    """By signal, as a guest takes seconds to start `perfbpfd reload`."""
    before = daemon.log.count("reloaded: ")
    daemon.write(_configuration(probes, **top))
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.log.count("reloaded: ") > before, lambda: f"a reload:\n{daemon.log}")


def wait_for_rest(daemon: Daemon) -> None:
    """Wait until the daemon and its children have done what they do only once, such as reading a new program."""

    def used() -> float:
        family = [psutil.Process(daemon.process.pid), *psutil.Process(daemon.process.pid).children(recursive=True)]
        return sum(cpu_seconds(each.pid) for each in family)

    def is_at_rest() -> bool:
        before = used()
        time.sleep(_RESTING_SECONDS)
        return used() - before < _RESTING_SHARE * _RESTING_SECONDS

    wait_for(is_at_rest, "the daemon to come to rest")


def expect_books(daemon: Daemon, probe: str, hits: int) -> None:
    expect(f"perfbpfd's books of {probe}", daemon.scrape().books(probe), {"hits": hits, "recorded": hits})


class Peer:
    """A peer's process. It speaks in lines of JSON, the first when it is ready."""

    def __init__(self, command: list[str], environment: dict[str, str], output: int = subprocess.PIPE) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdout=output, stderr=self._errors, text=True, env=os.environ | environment
        )
        self.pid = self._process.pid

    def read(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self._errors.seek(0)
            raise RuntimeError(f"{self._process.args!s:.200} ended early:\n{self._errors.read()}")
        return json.loads(line)

    def advance(self) -> Any:
        """Have a bcc script take its next step, and return its answer."""
        self._process.send_signal(signal.SIGUSR1)
        return self.read()

    def finish(self) -> list[Any]:
        assert self._process.stdout
        self._process.send_signal(signal.SIGINT)
        return [json.loads(line) for line in self._process.stdout if line.strip()]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()


@contextlib.contextmanager
def bpftrace(script: str, *options: str) -> Iterator[Peer]:
    with contextlib.closing(Peer([*_BPFTRACE, *options, "-f", "json", "-e", _SAY_READY + script], {})) as peer:
        while peer.read()["type"] != "printf":
            pass
        yield peer


@contextlib.contextmanager
def bpftrace_to_file(script: str, output: Path) -> Iterator[Peer]:
    """Buffered by line, its default. With -o, or fully buffered, it holds the last lines back until it ends."""
    command = [*_BPFTRACE, "-e", _SAY_READY + script]
    with output.open("a") as file, contextlib.closing(Peer(command, {}, file.fileno())) as peer:
        wait_for(lambda: b"ready" in output.read_bytes(), "bpftrace to attach", patience=30)
        yield peer


def bpftrace_maps(peer: Peer) -> dict[str, Any]:
    """Stops it."""
    return {
        name: data for line in peer.finish() if line["type"] in ("map", "hist") for name, data in line["data"].items()
    }


def total_of(printed: Any) -> int:
    """How many hits a map of bpftrace's holds, be it a count or a histogram, with keys or without."""
    if isinstance(printed, dict):
        return sum(map(total_of, printed.values()))
    return sum(bucket["count"] for bucket in printed) if isinstance(printed, list) else printed


@contextlib.contextmanager
def bcc(script: str, *arguments: object) -> Iterator[Peer]:
    """One of peers/. It compiles against perfbpfd's stub headers, which is quicker than a kernel's real ones."""
    with tempfile.TemporaryDirectory() as stubs:
        toolchain.write_stubs(Path(stubs))
        command = [toolchain.interpreters()[0], "-u", str(PEERS / f"{script}.py"), *map(str, arguments)]
        with contextlib.closing(Peer(command, {"BCC_KERNEL_SOURCE": stubs})) as peer:
            yield peer
