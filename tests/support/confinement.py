"""Keeping daemons from hearing of the machine's other processes, where tests and benchmarks run on its own kernel."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from perfbpfd.host.facts import Facts
from perfbpfd.host.program_news import ONLY_CGROUP


@contextlib.contextmanager
def in_own_cgroup() -> Iterator[Path]:
    """This process and those that it starts are in a new cgroup, and their daemons hear of no process outside it."""
    root = Facts().cgroup_root
    before = root + re.search(r"(?m)^0::(.*)", Path("/proc/self/cgroup").read_text())[1]
    folder = Path(before, f"tests_{os.getpid()}.slice")
    folder.mkdir()
    (folder / "cgroup.procs").write_text("0")
    try:
        with mock.patch.dict(os.environ, {ONLY_CGROUP: str(folder)}):
            yield folder
    finally:
        for pid in (folder / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                Path(before, "cgroup.procs").write_text(pid)
        folder.rmdir()
