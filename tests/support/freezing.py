"""Freezing a file system, in guests that may have no fsfreeze."""

import contextlib
import fcntl
import os

_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878


@contextlib.contextmanager
def frozen(mount_point):
    """Meanwhile, whoever writes to the file system waits uninterruptibly."""
    with contextlib.ExitStack() as afterwards:
        folder = os.open(mount_point, os.O_RDONLY)
        afterwards.callback(os.close, folder)
        fcntl.ioctl(folder, _FIFREEZE, 0)
        afterwards.callback(fcntl.ioctl, folder, _FITHAW, 0)
        yield
