"""The programs of tests/workloads. They are built once and kept, since compiling is slow in a guest."""

import contextlib
import hashlib
import re
import subprocess
import threading
from pathlib import Path

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import PATIENCE, ROOT

SOURCES = ROOT / "tests" / "workloads"
GO_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
# Further options that a source always gets.
_OWN_OPTIONS = {
    "paths": ("-O2", "-fomit-frame-pointer"),
    "openmp": ("-fopenmp", "-Wno-unused"),
    "stamp": ("-shared", "-fPIC"),
}


_ONLY_NATIVE = ("carts", "news", "orders", "parcels", "shapes")


def _compiler(source, machine):
    """The command that builds a source, up to its options."""
    if source.suffix == ".go":
        return ["env", f"GOARCH={GO_MACHINES[machine]}", f"GOCACHE={ROOT}/build/go-cache", "go", "build"]
    if source.suffix == ".rs":
        return ["rustc", "-Copt-level=1", "-Cstrip=debuginfo"]
    if source.stem.startswith("musl_"):
        return ["musl-gcc", "-O1", "-Wall", "-Werror"]
    # <sys/sdt.h> suits any machine, but lies among this one's headers.
    shared = ["-idirafter", f"/usr/include/{MACHINE}-linux-gnu", "-Wall", "-Werror", "-pthread"]
    if source.suffix == ".cc":
        return [f"{machine}-linux-gnu-g++", "-O2", *shared]
    return [f"{machine}-linux-gnu-gcc", "-O1", *shared]


def build(name, machine=MACHINE, options=()):
    """The path of the program for a machine. Its file name is `name`, and so is its comm."""
    [source] = SOURCES.glob(f"{name}.*")
    options = (*_OWN_OPTIONS.get(name, ()), *options)
    headers = b"".join(header.read_bytes() for header in sorted(SOURCES.glob("*.h")))
    inputs = source.read_bytes() + headers + " ".join(options).encode()
    program = ROOT / "build" / "workloads" / machine / hashlib.sha256(inputs).hexdigest()[:12] / name
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        partial = program.with_suffix(f".{threading.get_native_id()}")
        subprocess.run([*_compiler(source, machine), *options, "-o", partial, source], check=True)
        partial.replace(program)
    return program


def run(program, *steps, **options):
    """Runs to the end, and returns what it printed."""
    command = [program, *(step if isinstance(step, bytes) else str(step) for step in steps)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE, **options).stdout


@contextlib.contextmanager
def paused(program, *steps):
    """Yields once the program has reached its `wait` step. It goes on when the context ends."""
    with subprocess.Popen(
        [program, *map(str, steps)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "waiting\n"
        yield child
        child.output, _ = child.communicate(timeout=PATIENCE)
    assert child.returncode == 0


def has_breakpoint(child):
    """Whether a running program has one in its own code, of which that makes a private copy."""
    mappings = Path(f"/proc/{child.pid}/smaps").read_text()
    return int(re.search(r" r-xp (?s:.*?)Anonymous: +(\d+)", mappings)[1]) > 0


def build_all(machine=MACHINE):
    """Those that guests run."""
    for path in sorted(SOURCES.iterdir()):
        lacks_compiler = path.stem.startswith("musl_") and machine != MACHINE
        if path.suffix in (".c", ".cc", ".go") and path.stem not in _ONLY_NATIVE and not lacks_compiler:
            build(path.stem, machine)


if __name__ == "__main__":
    build_all()
