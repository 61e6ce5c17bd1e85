"""Running bcc in a short-lived child, so that the daemon never holds LLVM."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from perfbpfd.base.errors import HostError, Stopped
from perfbpfd.loaders.bcc_child import NO_BCC

_HERE = Path(__file__).parent
_PATIENCE = 600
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


# Set when the process is told to stop: a running compiler is killed.
stopping = threading.Event()


class CompileError(Exception):
    """Carries all that the compiler said."""


def interpreters() -> list[str]:
    chosen = os.environ.get("PERFBPFD_BCC_PYTHON")
    return [chosen] if chosen else list(dict.fromkeys(("/usr/bin/python3", sys.executable)))


def write_stubs(folder: Path) -> None:
    for name, text in {**_STUBS, "include/linux/types.h": (_HERE / "stub.h").read_text()}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def _run(command: list[str], text: str, environment: dict[str, str]) -> tuple[int, bytes, str]:
    pipe, feed = subprocess.PIPE, text.encode(errors="replace")
    # In a session of its own, so that a Ctrl-C meant for the daemon is not reported as a failed compile.
    with (
        subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment,
            cwd=environment["TMPDIR"],
            start_new_session=True,
        ) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        talk = pool.submit(child.communicate, feed)
        deadline = time.monotonic() + _PATIENCE
        while not wait([talk], timeout=0.2).done:
            if stopping.is_set() or time.monotonic() > deadline:
                child.kill()
        if stopping.is_set():
            raise Stopped
        made, said = talk.result()
    return child.returncode, made, said.decode(errors="replace")


def run_bcc(text: str, headers: bool = False, listing: bool = False) -> tuple[dict[str, Any], str]:
    """What bcc made, and what it said. With `headers`, against the kernel's real ones."""
    try:
        return _run_bcc(text, headers, listing)
    except OSError as error:
        raise HostError(f"cannot run the compiler: {error.strerror}; check memory, limits and room in TMPDIR") from None


def _run_bcc(text: str, headers: bool, listing: bool) -> tuple[dict[str, Any], str]:
    with tempfile.TemporaryDirectory(prefix="perfbpfd-") as folder:
        # bcc trusts whatever it finds in TMPDIR, so it gets one of its own.
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR": folder}
        # LLVM grows and shrinks its heap all the time; slack spares it the page faults.
        environment["MALLOC_TOP_PAD_"] = str(16 << 20)
        if not headers:
            write_stubs(Path(folder))
            environment["BCC_KERNEL_SOURCE"] = folder
        elif "BCC_KERNEL_SOURCE" in os.environ:
            environment["BCC_KERNEL_SOURCE"] = os.environ["BCC_KERNEL_SOURCE"]
        for interpreter in interpreters():
            command = [interpreter, "-I", str(_HERE / "bcc_child.py"), *["listing"] * listing]
            try:
                status, made, said = _run(command, text, environment)
            except (FileNotFoundError, PermissionError):
                continue
            if status == 0:
                return json.loads(made.splitlines()[-1]), said
            if status != NO_BCC:
                raise CompileError(said or f"error: the compiler ended with status {status}")
    raise HostError("bcc is missing; install it with: apt install python3-bpfcc (the `bcc` on PyPI is another project)")
