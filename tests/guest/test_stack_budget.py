"""Programs that take user stacks are the largest that we make. Each kernel's verifier must have room to spare."""

import re
import shutil
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.profiles import among, folded
from tests.support.workloads import build, run

# The verifier gives up after a million instructions. One pass through the code for a stack takes a third of that.
ONE_PASS = 450_000
CONFIG = """
event_log: stdout
probes:
  timed:
    uprobe: PATHS:leaf
    filter: comm == paths, latency > 0
    labels: {from: usym(caller)}
    latency:
    profile: user
    events: {one: ustack, argument: arg0, took: latency, other: ustack}
  in_kernel:
    syscall: getppid
    filter: comm == paths
    latency:
    profile: [user, kernel]
    events: [ustack, retval]
    sample: 2
"""


def verified_instructions(daemon):
    descriptions = "".join(path.read_text() for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir())
    return [int(number) for number in re.findall(r"verified_insns:\s+(\d+)", descriptions)]


def test_timed_probes_with_a_profile_and_stacks_in_events_take_one_pass(tmp_path):
    paths = shutil.copy(build("paths"), tmp_path)
    with Daemon(tmp_path, CONFIG.replace("PATHS", str(paths))) as daemon:
        assert [daemon.scrape().state(probe)[0] for probe in ("timed", "in_kernel")] == ["attached"] * 2, daemon.log
        assert max(verified_instructions(daemon)) < ONE_PASS
        run(paths, "direct", 7, "asks", 10)
        timed, in_kernel = daemon.events("timed", 7), daemon.events("in_kernel", 5)
        stacks = among(folded(daemon, "timed"), "main", "direct", "leaf")
    assert stacks == {"main;direct;leaf": sum(event["took"] for event in timed)}
    assert [(event["one"][:3], event["other"][:3]) for event in timed] == [(["leaf", "direct", "main"],) * 2] * 7
    assert [event["ustack"][1:3] for event in in_kernel] == [["asks", "main"]] * 5
