"""The small programs of tests/workloads/load, which do what stress-ng, fio, iperf3 and PostgreSQL do not."""

import functools
import sys

from tests.support import postgres
from tests.support.workloads import SOURCES, build

# The compiler's options for each kind of program. musl has no copy of the kernel's headers.
KINDS = {
    "64-bit": (),
    "32-bit": ("-m32",),
    "musl": ("-specs", "/usr/lib/x86_64-linux-musl/musl-gcc.specs", "-idirafter", "/usr/include"),
}
SOCKETS = (sys.executable, "-I", "-S", SOURCES / "load" / "sockets.py")


@functools.cache
def in_unit():
    return build("load/in_unit")


@functools.cache
def calls(kind):
    return build("load/calls", options=KINDS[kind])


def ring_opens():
    return build("load/ring_opens", options=("-Wl,--no-as-needed", "-luring"))


@functools.cache
def as_mptcp():
    """The prefix of a command whose TCP sockets are to be Multipath TCP."""
    return "env", f"LD_PRELOAD={build('load/as_mptcp', options=('-shared', '-fPIC'))}"


def prepare():
    """Build on the host all that would be slow to build in a guest."""
    for program in (in_unit, ring_opens, as_mptcp, postgres.empty_cluster):
        program()
    for kind in KINDS:
        calls(kind)
