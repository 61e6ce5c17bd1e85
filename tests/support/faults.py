"""Making one step fail, of all the steps in which an Engine asks something of the kernel or of systemd."""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import threading
from unittest import mock

from perfbpfd.base import memfd
from perfbpfd.host import inodes
from perfbpfd.host.systemd import ServiceManager
from perfbpfd.kernel import bpf, perf

STEPS = (
    (bpf, "syscall"),
    (perf, "syscall"),
    (fcntl, "ioctl"),
    (mmap, "mmap"),
    (os, "dup"),
    (memfd._libc, "memfd_create"),
    (os, "pread"),
    (os, "pwrite"),
    (ServiceManager, "_send"),
)


def out_of_memory():
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


@contextlib.contextmanager
def failing_at(step, fail=out_of_memory):
    """Call `fail` in place of the step with this number. Yields a list, which then gets that step's name."""
    numbers, failed, asking = itertools.count(), [], set()

    def uncounted(real):
        """The questions about inodes change nothing and come again and again, so their parts are no steps."""

        def ask(*arguments):
            asking.add(threading.get_ident())
            try:
                return real(*arguments)
            finally:
                asking.discard(threading.get_ident())

        return ask

    def is_counted():
        # The listener's steps would come at other places in each run.
        return threading.get_ident() not in asking and threading.current_thread().name != "programs"

    def counted(name, real):
        def take_step(*arguments, **options):
            if is_counted() and next(numbers) == step:
                failed.append(name)
                fail()
            return real(*arguments, **options)

        return take_step

    with contextlib.ExitStack() as patches:
        for owner, name in STEPS:
            patches.enter_context(mock.patch.object(owner, name, counted(name, getattr(owner, name))))
        patches.enter_context(mock.patch.object(inodes, "identify", counted("identify", uncounted(inodes.identify))))
        patches.enter_context(mock.patch.object(inodes, "mapped_by", uncounted(inodes.mapped_by)))
        yield failed
