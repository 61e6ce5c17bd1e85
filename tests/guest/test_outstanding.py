"""What is outstanding in the kernel, and pairs of system calls. The native tier has the rest."""

import pytest

from tests.support.daemon import Daemon, wait_for
from tests.support.holder import holding
from tests.support.profiles import among, folded
from tests.support.workloads import build

CONFIG = """
inventory: false
probes:
  pipes:
    function: alloc_pipe_info
    filter: comm == holder, retval != 0
    labels: [comm]
    outstanding: {key: retval, until: {function: free_pipe_info, key: args.pipe}}
    profile: kernel
  turnaround:
    syscall: recvfrom
    filter: comm == holder, retval > 0
    latency: {from: return, key: [tid, args.fd], until: {syscall: sendto}, split: true}
"""
WITH_STACKS = """
inventory: false
event_log: stdout
include: [heap]
probes:
  heap: {only: {pid: PID}}
  both:
    uprobe: HOLDER:take
    labels: [comm, unit]
    outstanding: {key: [pid, arg0], until: {uprobe: "HOLDER:give"}}
    profile: [user, kernel]
    events: [ustack]
    sample: 2
  kept:
    uprobe: HOLDER:take
    filter: comm == holder, arg1 > 0 || arg0 == 3
    labels: [comm, unit]
    latency: {key: [pid, arg0], until: {uprobe: "HOLDER:give"}}
    profile: [user, kernel]
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("outstanding"), CONFIG) as running:
        yield running


def test_objects_of_the_kernel_are_outstanding_until_it_frees_them(daemon):
    with holding(build("holder")) as process:
        for _ in range(3):
            process.do("pipe")
        process.do("close_range", 3, 4)
        daemon.wait(lambda metrics: metrics.by("pipes_outstanding", "comm") == {"holder": 2})
        stacks = folded(daemon, "pipes")
        assert sum(weight for frames, weight in stacks.items() if "do_pipe2" in frames) == 2, stacks
    daemon.wait(lambda metrics: metrics.value("pipes_outstanding") == 0)


def test_a_time_from_a_return_leaves_out_the_wait_for_the_request(daemon):
    """The program waits 300 ms for each request, and sleeps 20 ms before it answers."""
    with holding(build("holder")) as process:
        process.do("serve", 3)
    metrics = daemon.scrape()
    assert {book: metrics.books("turnaround").get(book) for book in ("recorded", "pending")} == {
        "recorded": 3,
        "pending": None,
    }
    spent = metrics.by("turnaround_spent_seconds_total", "state")
    assert sum(spent.values()) == pytest.approx(metrics.value("turnaround_seconds_sum"))
    assert 0.05 <= spent["blocked"] < 0.6, spent


@pytest.mark.long
def test_this_kernel_takes_the_programs_with_user_stacks(tmp_path):
    program = build("holder")
    with holding(program) as process:
        config = WITH_STACKS.replace("HOLDER", str(program)).replace("PID", str(process.pid))
        with Daemon(tmp_path, config) as daemon:
            assert set(daemon.scrape().by("probe_state", "state")) == {"attached"}, daemon.log
            process.do("heap", 2), process.do("first", 1, 5, 10), process.do("give_elsewhere", 1)
            assert daemon.scrape().value("both_outstanding") == 9
            assert among(folded(daemon, "heap"), "by_realloc", "by_nothing") == {"by_realloc": 10_000}
            assert among(folded(daemon, "both"), "first") == {"first": 9}
            assert wait_for(lambda: among(folded(daemon, "kept"), "first", "giver")).keys() == {"first"}
