"""Talking to tests/workloads/holder.c."""

import contextlib
import subprocess

from tests.support.daemon import PATIENCE

# What one round of the command `heap` keeps, by function: its blocks, and their bytes.
KEPT_BY_HEAP = {
    "by_malloc": (1, 1000),
    "by_calloc": (1, 600),
    "by_realloc": (1, 5000),
    "by_reallocarray": (1, 770),
    "by_posix_memalign": (2, 700),
    "by_alignment": (3, 238),
    "by_mapping": (1, 3 << 20),
    "by_failure": (1, 40),
    "by_nothing": (0, 0),
}


class Holder:
    def __init__(self, child):
        self._child = child
        self.pid = child.pid
        self.do("nothing")

    def do(self, *words):
        """Has it carry out one command, and returns the numbers that it prints."""
        print(*words, file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        assert line, "the program has ended"
        return list(map(int, line.split()))

    def end(self):
        self._child.communicate(timeout=PATIENCE)


@contextlib.contextmanager
def holding(program, **options):
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as child:
        try:
            yield Holder(child)
        finally:
            child.kill()
