"""What the scripts need of the machine that they run on: its tools, and a cache for what they download."""

from __future__ import annotations

import fcntl
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "perfbpfd-guest").resolve()
TIMED_OUT, BROKEN = 124, 125


class GuestError(Exception):
    """Why a script cannot go on, and the status to exit with."""

    def __init__(self, message: str, status: int = BROKEN) -> None:
        super().__init__(message)
        self.status = status


def say(message: str) -> None:
    print(f"{Path(sys.argv[0]).name}: {message}", file=sys.stderr, flush=True)


def tool(*command: str | Path, cwd: Path | None = None) -> bytes:
    """Run a program, and return its output."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise GuestError(f"{shlex.join(map(str, command))} failed:\n{done.stderr.decode().rstrip()}")
    return done.stdout


def install(*groups: str) -> None:
    """Install these groups of scripts/install-packages."""
    if subprocess.run([SCRIPTS / "install-packages", *groups]).returncode:
        raise GuestError(f"the packages of the group {' and '.join(groups)} could not be installed")


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache, which `fill` makes at the first call.

    Scripts that start together take turns, and a folder whose filling was cut short is never used.
    """
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                new = Path(scratch, name)
                new.mkdir()
                fill(new)
                new.rename(CACHE / name)
    return CACHE / name
