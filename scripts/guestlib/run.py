"""One run of a guest, from its boot to the exit status of its command."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from guestlib.boot import initramfs, qemu_command
from guestlib.host import TIMED_OUT, GuestError, tool
from guestlib.kernels import Kernel


def compile_for_guest(request: Path) -> None:
    """Run bcc as guest.d/host-bcc asks. A generated program compiles to the same bytes on any kernel."""
    with tempfile.TemporaryDirectory(prefix="perfbpfd-guest-") as headers:
        tool("tar", "--extract", "--no-same-owner", "--file", request / "headers.tar", "--directory", headers)
        done = subprocess.run(
            [os.environ.get("PERFBPFD_BCC_PYTHON") or "/usr/bin/python3", "-I", request / "bcc_child.py"],
            input=(request / "source.c").read_bytes(),
            capture_output=True,
            cwd=headers,
            env={"PATH": os.environ["PATH"], "TMPDIR": headers, "BCC_KERNEL_SOURCE": headers},
        )
    # Each file appears whole and readable, whatever our umask, and the status comes last.
    for name, content in (
        ("stdout", done.stdout),
        ("stderr", done.stderr),
        ("status", b"%d\n" % (done.returncode % 256)),
    ):
        partial = request / "partial"
        partial.write_bytes(content)
        partial.chmod(0o644)
        partial.rename(request / name)


def follow(qemu: subprocess.Popen[bytes], exchange: Path, options: argparse.Namespace) -> bool:
    """Copy the command's output to ours as it comes, and compile what the guest asks for. False if time ran out."""
    deadline = time.monotonic() + options.timeout
    with open(exchange / "output", "rb", buffering=0) as source:
        while True:
            ended = qemu.poll() is not None
            sys.stdout.buffer.write(source.read())
            sys.stdout.buffer.flush()
            if ended or (options.timeout and time.monotonic() > deadline):
                return ended
            for marker in exchange.glob("compile/*/asked") if options.host_compiler else ():
                # The marker stays. Removing it while the guest is still creating it would fail that call over 9p.
                if not marker.with_name("status").exists():
                    compile_for_guest(marker.parent)
            time.sleep(0.05)


def run(kernel: Kernel, job: Path, options: argparse.Namespace) -> int:
    """Boot a guest with its files in the empty folder `job`, and return its command's exit status."""
    exchange = job / "exchange"
    (exchange / "out").mkdir(parents=True)
    (exchange / "compile").mkdir()
    # For a daemon that runs as a user of its own. On the host, `job` keeps other users out.
    exchange.chmod(0o755)
    (exchange / "compile").chmod(0o777)
    for path in (exchange / "output", job / "console"):
        path.touch()
    (job / "initramfs").write_bytes(initramfs(kernel, options))
    with open(job / "qemu.log", "wb") as log:
        # In a session of its own, so that Ctrl-C comes to us alone.
        qemu = subprocess.Popen(
            qemu_command(kernel, job, options),
            cwd=job,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        in_time = follow(qemu, exchange, options)
    finally:
        qemu.kill()
        qemu.wait()
        if options.out:
            shutil.copytree(exchange / "out", options.out, symlinks=True, dirs_exist_ok=True)

    if (exchange / "status").exists():
        return int((exchange / "status").read_text())
    console = (job / "console").read_text(errors="replace").splitlines()[-60:]
    evidence = "".join(f"\n  {line}" for line in console + (job / "qemu.log").read_text().splitlines())
    if in_time:
        raise GuestError(f"{kernel.release} stopped before the command ended{evidence}")
    raise GuestError(f"{kernel.release} was still running after {options.timeout:g} s{evidence}", TIMED_OUT)
