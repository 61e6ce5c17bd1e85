"""The C programs of tests/workloads. They are built once and kept, since compiling is slow in a guest."""

import contextlib
import hashlib
import subprocess
import threading

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import PATIENCE, ROOT

SOURCES = ROOT / "tests" / "workloads"


def build(name, machine=MACHINE):
    """The path of the program for a machine. Its file name is `name`, and so is its comm."""
    source = SOURCES / f"{name}.c"
    fingerprint = hashlib.sha256(source.read_bytes() + (SOURCES / "steps.h").read_bytes()).hexdigest()[:12]
    program = ROOT / "build" / "workloads" / machine / fingerprint / name
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        partial = program.with_suffix(f".{threading.get_native_id()}")
        # <sys/sdt.h> suits any machine, but lies among this one's headers.
        compiler = [f"{machine}-linux-gnu-gcc", "-idirafter", f"/usr/include/{MACHINE}-linux-gnu"]
        subprocess.run([*compiler, "-O1", "-Wall", "-Werror", "-pthread", "-o", partial, source], check=True)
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


def build_all(machine=MACHINE):
    for path in sorted(SOURCES.glob("*.c")):
        build(path.stem, machine)


if __name__ == "__main__":
    build_all()
