"""The PMU and SET_BPF, against the kernel's real answers."""

import contextlib
import errno
import os
import struct
from pathlib import Path

import pytest

from perfbpfd.attach import attach, set_bpf
from perfbpfd.host.systemd import ServiceManager
from perfbpfd.kernel import bpf, perf
from perfbpfd.kprobe_pmu import open_kprobe
from perfbpfd.running.state.names import EVENT_ROLE, StoredName
from perfbpfd.running.state.store import MAX_STORED_HOOKS, Holdings, Kept
from tests.support.keeper import Keeper
from tests.support.kernel import GETPPID, kprobes
from tests.support.workloads import run


@pytest.fixture
def counter():
    """A map, and the code of a program that adds 1 to it."""
    total = bpf.Map.create(bpf.MapSpec("total", bpf.MAP_ARRAY, 4, 8, 1), 1)
    add_one = [(0x18, 0x21, 0, total.handle.fd), (0, 0, 0, 0), (0xB7, 2, 0, 1), (0xDB, 0x21, 0, 0)]
    with total.handle:
        yield total, b"".join(struct.pack("=BBhi", *each) for each in (*add_one, (0xB7, 0, 0, 0), (0x95, 0, 0, 0)))


def test_attaching_twice_meets_eexist_and_counts_once(counter, work):
    total, code = counter
    with bpf.load_program(bpf.PROG_KPROBE, code, "twice") as program, open_kprobe(GETPPID) as event:
        assert set_bpf(event, program) is True
        assert set_bpf(event, program) is False
        before = int.from_bytes(total.lookup(bytes(4)), "little")
        run(work, "getppid", 1000)
        assert int.from_bytes(total.lookup(bytes(4)), "little") - before == 1000
        assert Path("/sys/kernel/tracing/kprobe_events").read_text() == ""


def test_raw_tracepoints_leave_an_older_systemds_room_to_the_hooks_that_close_slowly(counter, tmp_path, monkeypatch):
    def holdings(handle, count):
        return Holdings({}, {StoredName("2-1", f"{EVENT_ROLE}{number}"): handle for number in range(count)})

    monkeypatch.setattr(ServiceManager, "closes_in_background", False)
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(bpf.load_program(bpf.PROG_RAW_TRACEPOINT, counter[1], "quick"))
        quick = stack.enter_context(bpf.open_raw_tracepoint(program, "sched_process_exec"))
        slow = stack.enter_context(open_kprobe(GETPPID))
        keeper = stack.enter_context(contextlib.closing(Keeper(tmp_path)))
        assert keeper.store().keep("quick", holdings(quick, MAX_STORED_HOOKS + 1)) is Kept.HOOKS
        # The next daemon tells them apart too.
        store = stack.enter_context(contextlib.closing(keeper.store()))
        assert store.keep("slow", holdings(slow, MAX_STORED_HOOKS)) is Kept.HOOKS
        assert store.keep("one_more", holdings(slow, 1)) is Kept.TOTALS


def test_any_other_errno_fails_and_leaks_nothing(counter):
    with bpf.load_program(bpf.PROG_TRACEPOINT, counter[1], "wrong_type") as program:
        before = os.listdir("/proc/self/fd"), kprobes()
        with pytest.raises(OSError) as raised:
            attach(lambda: open_kprobe(GETPPID), program)
        assert raised.value.errno == errno.EINVAL
        assert (os.listdir("/proc/self/fd"), kprobes()) == before


def test_only_the_event_of_a_cpu_that_was_offline_passes_for_dead():
    """An emulated processor's clock is unstable, and often stands still between two reads."""
    attr = perf.Attr(perf.TYPE_SOFTWARE, perf.SW_DUMMY, flags=0)
    with perf.open_event(attr, 0) as kept, perf.open_event(attr, 1) as dropped:
        verdicts = []
        for state in "01":
            Path("/sys/devices/system/cpu/cpu1/online").write_text(state)
            verdicts.append(perf.is_running(dropped, 1))
        assert verdicts == [False, False]
        assert all(perf.is_running(kept, 0) for _ in range(5000))


@pytest.mark.parametrize(
    ("symbol", "number"),
    [("no_such_function", errno.ENOENT), ("notify_die", errno.EINVAL), ("type_show", errno.EADDRNOTAVAIL)],
)
def test_a_refused_kprobe_never_falls_back_to_tracefs(symbol, number):
    with pytest.raises(OSError) as raised:
        open_kprobe(symbol)
    assert raised.value.errno == number
    assert Path("/sys/kernel/tracing/kprobe_events").read_text() == ""
