"""Talking to tests/workloads/holder.c."""

import contextlib
import subprocess

from tests.support.daemon import PATIENCE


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
