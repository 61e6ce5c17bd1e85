"""Python's frames: from a uprobe, from the kernel's own hooks while the GIL is let go, and in a container."""

import json
import os
import sys
from collections import Counter

from tests.support import tracebacks
from tests.support.counts import Count, judge
from tests.support.daemon import Daemon
from tests.support.profiles import folded
from tests.support.workloads import run

PYTHON = os.path.realpath(sys.executable)
PROBES = """
probes:
  traced: {uprobe: "LIBRARY:stamp", profile: user}
  asks: {syscall: getpgid, filter: comm == boxed, profile: [user, kernel]}
  sleeps: {syscall: clock_nanosleep, filter: comm == boxed, profile: user}
"""
SCRIPT = """
import os, time
def ask(): os.getpgid(0)
def rest(): time.sleep(0.001)
for _ in range(20): ask(), rest()
# Its file must still be there when the unwinder first reads it.
time.sleep(5)
"""
# The interpreter is a copy in a folder that only its own namespace has.
IN_CONTAINER = """
import ctypes, os, shutil, sys
_, box, python, script = sys.argv
libc, NEW_MOUNTS, NEW_PIDS, ALL_PRIVATE = ctypes.CDLL(None), 0x20000, 0x20000000, 0x44000
assert not libc.unshare(NEW_MOUNTS | NEW_PIDS) and not libc.mount(None, b"/", None, ALL_PRIVATE, None)
assert not libc.mount(b"none", box.encode(), b"tmpfs", 0, None)
boxed = shutil.copy(python, f"{box}/boxed")
sys.exit(os.spawnv(os.P_WAIT, boxed, [boxed, "-Sc", script]))
"""


def _python_frames(stacks):
    """The weights of the whole stacks, by the names of their Python functions."""
    weights = Counter()
    for frames, weight in stacks.items():
        names = [frame.partition(" ")[0] for frame in frames if frame.endswith(")") or frame.startswith("[")]
        weights[";".join(names)] += weight
    return dict(weights)


def trials(folder):
    """Yields each trial's name, with its verdict and a few words."""
    library, box = tracebacks.build_library(folder), folder / "box"
    box.mkdir()
    with Daemon(folder, PROBES.replace("LIBRARY", str(library))) as daemon:
        printed = map(json.loads, run(PYTHON, tracebacks.SCRIPT, library).splitlines())
        wanted = Counter(";".join(name for name, _, _ in hit["frames"]) for hit in printed)
        run(PYTHON, "-c", IN_CONTAINER, box, PYTHON, SCRIPT)
        counts = {
            "traced": Count(_python_frames(folded(daemon, "traced")), dict(wanted)),
            "asks": Count(_python_frames(folded(daemon, "asks")), {"<module>;ask": 20}),
            "sleeps": Count(_python_frames(folded(daemon, "sleeps")), {"<module>;rest": 20, "<module>": 1}),
        }
        metrics = daemon.scrape()
    for probe, count in counts.items():
        yield probe, judge(count, metrics, probe)
