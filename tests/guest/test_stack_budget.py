"""Programs that take user stacks are the largest that we make. Each kernel's verifier must have room to spare."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from perfbpfd.outputs.daemon.client import ask_once
from tests.support.daemon import Daemon
from tests.support.kernel import programs
from tests.support.profiles import among, folded
from tests.support.workloads import build, run

# The verifier gives up after a million instructions. One pass through the code for a stack takes a third of that.
ONE_PASS = 450_000
CONFIG = """
event_log: stdout
inventory: {run_time: true}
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
  samples: {perf_event: {event: cpu-clock, frequency: 19}, profile: user, labels: [cpu]}
"""


def verified_instructions(daemon):
    descriptions = ""
    for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the socket of a scrape that has ended
            descriptions += path.read_text()
    return [int(number) for number in re.findall(r"verified_insns:\s+(\d+)", descriptions)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return Path(shutil.copy(build("paths"), tmp_path_factory.mktemp("budget")))


@pytest.fixture(scope="module")
def daemon(paths):
    with Daemon(paths.parent, CONFIG.replace("PATHS", str(paths))) as running:
        yield running


def test_all_cpus_share_one_sampling_program_whose_runs_count_once(daemon):
    def runs():
        [program] = [each for each in programs().values() if each.get("name") == "samples"]
        return program.get("run_cnt", 0)

    for cpu in os.sched_getaffinity(0):
        with subprocess.Popen(["taskset", "-c", str(cpu), "sh", "-c", "while :; do :; done"]) as busy:
            try:
                daemon.wait(lambda metrics, cpu=cpu: metrics.by("samples_total", "cpu").get(str(cpu), 0) > 10)
            finally:
                busy.kill()
    before, status, after = runs(), ask_once(str(daemon.control), "status", cost=True), runs()
    [shown] = [probe["runs"] for probe in status["probes"] if probe["name"] == "samples"]
    assert 20 < before <= shown <= after


def test_timed_probes_with_a_profile_and_stacks_in_events_take_one_pass(daemon, paths):
    assert [daemon.scrape().state(probe)[0] for probe in ("timed", "in_kernel")] == ["attached"] * 2, daemon.log
    assert max(verified_instructions(daemon)) < ONE_PASS
    run(paths, "direct", 7, "asks", 10)
    timed, in_kernel = daemon.events("timed", 7), daemon.events("in_kernel", 5)
    stacks = among(folded(daemon, "timed"), "main", "direct", "leaf")
    assert stacks == {"main;direct;leaf": sum(event["took"] for event in timed)}
    assert [(event["one"][:3], event["other"][:3]) for event in timed] == [(["leaf", "direct", "main"],) * 2] * 7
    assert [event["ustack"][1:3] for event in in_kernel] == [["asks", "main"]] * 5
