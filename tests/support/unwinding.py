"""The unwinder's reading of files, in the test's own process."""

import mmap
import os

from perfbpfd.base.children import codec
from perfbpfd.host.elf.fatal_files import FatalFiles
from perfbpfd.reading.stacks.files import Files
from perfbpfd.reading.stacks.lookups import Lookups
from perfbpfd.reading.stacks.messages import NOTE_BYTES, Found


def look_up(wanted, fatal=None):
    """What the daemon would send, with descriptors that the caller must close."""
    lookups = Lookups(fatal or FatalFiles("the unwinder"))
    with lookups.answer(wanted) as found:
        text, content, descriptors = codec.encode(found)
        copies = [os.dup(fd) for fd in descriptors]
    lookups.close()
    return codec.decode(Found, text, content, copies).what


def files_in_this_process():
    return Files(look_up, mmap.mmap(-1, NOTE_BYTES), b"")
