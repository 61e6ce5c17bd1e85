"""Running bcc in a short-lived child process, so that the daemon never holds LLVM in its own memory."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from perfbpfd.base.children.process import Child, ChildEnded, Ending
from perfbpfd.base.errors import HostError, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.bcc_child import CANNOT_LOAD_BCC, DOES_NOT_COMPILE, NO_BCC

TIMEOUT_SECONDS = 600.0

_HERE = Path(__file__).parent
_MOST_IDLE_SECONDS, _MOST_SECONDS_TO_UNPACK = 10, 120
_MOST_LINES_QUOTED = 3
_EMPTY_PROGRAM = "int nothing(void *ctx) { return 0; }"
_REPAIR_REMEDY = "check the limits on memory, or run: apt install --reinstall python3-bpfcc libbpfcc"
# The files of the kernel's tree that bcc's own headers include.
_STUBS = {
    "include/linux/kconfig.h": "#define CONFIG_BPF_SYSCALL 1\n#define CONFIG_ARCH_HAS_SYSCALL_WRAPPER 1\n",
    "include/linux/version.h": "#define KERNEL_VERSION(a, b, c) ((a) << 16 | (b) << 8 | (c))\n"
    "#define LINUX_VERSION_CODE KERNEL_VERSION(5, 15, 0)\n",
    "include/asm/page.h": f"#define PAGE_SIZE {os.sysconf('SC_PAGESIZE')}\n",
    "include/linux/bpf_common.h": "",
    "include/linux/compiler_types.h": "",
    "include/linux/log2.h": "",
    "include/uapi/linux/bpf.h": "",
    "include/uapi/linux/if_packet.h": "",
}


class CompileError(Exception):
    """A source was not compiled. The text is all that the compiler said."""

    @property
    def error_lines(self) -> list[str]:
        """The first few lines that tell of an error."""
        return [line for line in str(self).splitlines() if "error" in line.lower()][:_MOST_LINES_QUOTED]


class CompilerFailure(CompileError):
    """The compiler gave no verdict on the source: it crashed, was killed, or printed no result."""

    reason = Reason.COMPILE

    def __init__(self, problem: str, *hints: str) -> None:
        super().__init__("\n".join((problem, *hints)))
        self.problem = problem
        self.hints = hints

    def for_probe(self) -> ProbeError:
        return ProbeError(self.reason, self.problem, *self.hints)


class CompilerKilled(CompilerFailure):
    """The compiler was killed or stopped from outside, which says nothing about the source."""

    reason = Reason.RESOURCES


class CompilerTimeout(CompilerFailure):
    """The compiler took too long, and was ended."""


class BrokenCompiler(CompilerFailure):
    """The compiler fails even on an empty program, so no source is to blame."""


@frozen
class _Outcome:
    """How the child ended, and what it printed."""

    ended: ChildEnded
    output: bytes
    messages: str

    @property
    def last_messages(self) -> list[str]:
        return self.messages.strip().splitlines()[-_MOST_LINES_QUOTED:]


def interpreters() -> list[str]:
    """The Python interpreters that may have bcc, in the order in which to try them."""
    chosen = os.environ.get("PERFBPFD_BCC_PYTHON")
    return [chosen] if chosen else list(dict.fromkeys(("/usr/bin/python3", sys.executable)))


def write_stubs(folder: Path) -> None:
    """Fill a folder with stand-ins for the kernel's headers: just enough for bcc to compile."""
    for name, text in {**_STUBS, "include/linux/types.h": (_HERE / "stub.h").read_text()}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def _environment(folder: Path, kernel_source: str | None) -> dict[str, str]:
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        # bcc trusts whatever it finds in TMPDIR, so it gets one of its own.
        "TMPDIR": str(folder),
        # LLVM grows and shrinks its heap all the time; slack spares it the page faults.
        "MALLOC_TOP_PAD_": str(16 << 20),
    }
    if kernel_source is not None:
        environment["BCC_KERNEL_SOURCE"] = kernel_source
    return environment


def _run_child(
    command: list[str], text: str, environment: dict[str, str], cancelled: threading.Event | None
) -> _Outcome:
    """Raises CompilerTimeout or OSError."""
    folder, deadline = environment["TMPDIR"], time.monotonic() + TIMEOUT_SECONDS
    # With the kernel's real headers, bcc may first wait for tar to unpack them.
    idle = _MOST_IDLE_SECONDS if environment.get("BCC_KERNEL_SOURCE") == folder else _MOST_SECONDS_TO_UNPACK
    child = Child(
        command, patience=TIMEOUT_SECONDS, most_idle_seconds=idle, cancelled=cancelled, env=environment, cwd=folder
    )
    with contextlib.closing(child):
        try:
            output, ended = child.run(text.encode(errors="replace"))
        except ChildEnded as error:
            if time.monotonic() >= deadline:
                remedy = "check the host's load, and any limit on the daemon's CPU"
                raise CompilerTimeout(f"the compiler {error}", remedy) from None
            output, ended = b"", error
    return _Outcome(ended, output, child.stderr.decode(errors="replace"))


def _run_first_with_bcc(
    arguments: list[str], text: str, environment: dict[str, str], cancelled: threading.Event | None
) -> _Outcome:
    """Run the child under the first interpreter that can load bcc. Raises HostError if there is none."""
    obstacles = []
    for interpreter in interpreters():
        command = [interpreter, "-I", str(_HERE / "bcc_child.py"), *arguments]
        try:
            outcome = _run_child(command, text, environment, cancelled)
        except FileNotFoundError:  # This host has no such interpreter.
            continue
        except PermissionError as error:
            remedy = "name an interpreter that has bcc in PERFBPFD_BCC_PYTHON"
            obstacles.append(HostError(f"cannot run {interpreter} for bcc: {error.strerror}", remedy))
            continue
        if outcome.ended.status == CANNOT_LOAD_BCC:
            cause = " ".join(outcome.last_messages)
            obstacles.append(HostError(f"bcc is installed but cannot be loaded: {cause}", _REPAIR_REMEDY))
        elif outcome.ended.status != NO_BCC:
            return outcome
    if obstacles:
        raise obstacles[0]
    raise HostError(
        "bcc is missing", "install it with: apt install python3-bpfcc (the `bcc` on PyPI is another project)"
    )


def _result_of(outcome: _Outcome) -> dict[str, Any]:
    """The JSON that the child printed. Raises the CompileError that tells why there is none."""
    ended, problem = outcome.ended, f"the compiler {outcome.ended}"
    if ended.status == DOES_NOT_COMPILE:
        raise CompileError(outcome.messages)
    if ended.how in (Ending.KILLED, Ending.STALLED):
        raise CompilerKilled(problem, "it may have run out of memory: look in the kernel's log, and at MemoryMax=")
    if ended.status != 0:
        raise CompilerFailure(problem, *outcome.last_messages)
    try:
        # libbcc may print lines of its own first.
        result = json.loads(outcome.output.splitlines()[-1])
        return {"functions": result["functions"], "tables": result["tables"], "btf": result.get("btf", "")}
    except (IndexError, KeyError, TypeError, ValueError):
        raise CompilerFailure("the compiler ended without a result", *outcome.last_messages) from None


def run_bcc(
    text: str, headers: bool = False, listing: bool = False, cancelled: threading.Event | None = None
) -> tuple[dict[str, Any], str]:
    """Compile C, and return what bcc made (its `functions`, `tables` and `btf`) and what it said.

    With `headers`, it compiles against the kernel's real headers. With `listing`, what it says includes
    each instruction beside its source line. Raises CompileError, or HostError if bcc cannot be run at all.
    Once `cancelled` is set, the compiler is killed and this raises Stopped.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="perfbpfd-") as folder:
            if headers:
                kernel_source = os.environ.get("BCC_KERNEL_SOURCE")
            else:
                write_stubs(Path(folder))
                kernel_source = folder
            environment = _environment(Path(folder), kernel_source)
            arguments = ["listing"] if listing else []
            outcome = _run_first_with_bcc(arguments, text, environment, cancelled)
    except OSError as error:
        remedy = "check memory, limits and room in TMPDIR"
        raise HostError(f"cannot run the compiler: {error.strerror}", remedy) from None
    return _result_of(outcome), outcome.messages


class Compiler:
    """bcc, for the length of one build. It tells a broken compiler from a source that does not compile.

    If the first run fails, it tries an empty program. If that fails too, it does not run bcc again.
    """

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self._cancelled = cancelled
        self._has_worked = False
        self._breakage: BrokenCompiler | None = None

    def run(self, text: str, headers: bool = False, listing: bool = False) -> tuple[dict[str, Any], str]:
        """Compile as `run_bcc` does. Raises BrokenCompiler if no source at all would compile.

        A compiler that is killed or stopped gets a second try.
        """
        if self._breakage:
            raise self._breakage
        try:
            result = run_bcc(text, headers, listing, self._cancelled)
        except CompileError as error:
            if not self._has_worked:
                self._try_empty_program()
            if not isinstance(error, CompilerKilled):
                raise
            result = run_bcc(text, headers, listing, self._cancelled)
        self._has_worked = True
        return result

    def _try_empty_program(self) -> None:
        try:
            run_bcc(_EMPTY_PROGRAM, cancelled=self._cancelled)
        except CompilerFailure as failure:
            self._breakage = BrokenCompiler(
                f"{failure.problem}, even on an empty program", *failure.hints, _REPAIR_REMEDY
            )
        except CompileError as error:
            cause = error.error_lines or str(error).splitlines()[-_MOST_LINES_QUOTED:]
            self._breakage = BrokenCompiler("the compiler fails even on an empty program", *cause, _REPAIR_REMEDY)
        if self._breakage:
            raise self._breakage
        self._has_worked = True
