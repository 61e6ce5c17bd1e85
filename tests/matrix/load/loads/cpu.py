"""Loads that use CPUs and wait for them."""

import time

from tests.matrix.load import counters
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import stress_ng
from tests.matrix.load.units import FIRST_CPU, LAST_CPU
from tests.support.daemon import wait_for

SAMPLES_PER_SECOND = 19
WAITS = ("runqueue_wait", "preemption_wait")
SPIN = "--cpu-method loop --cpu"


def _start(unit, command, threads):
    unit.start(*command)
    wait_for(lambda: len(unit.threads()) >= threads, f"{threads} threads in {unit.name}")


def _wait_rows(ours, probe, unit):
    """The rows for a frozen unit. The kernel has one time for both kinds of wait, so that is set beside their sum.

    A thread is woken once at its birth, and once after each voluntary switch but the last.
    """
    [other], delay = set(WAITS) - {probe}, counters.run_delay(unit)
    kind = "voluntary" if probe == "runqueue_wait" else "nonvoluntary"
    count, switches = ours.value(f"{probe}_seconds_count", unit=unit.name), counters.context_switches(unit, kind)
    yield ours.row(probe, "waits", count, switches, f"/proc/PID/status {kind}_ctxt_switches")
    total = sum(ours.value(f"{each}_seconds_sum", unit=unit.name) for each in WAITS)
    yield ours.row(
        probe,
        f"time, with {other}",
        total,
        seconds(delay),
        "/proc/PID/schedstat",
        also=[other],
        most_per_hit=delay / switches,
    )


@load(*WAITS, "softirq_duration")
def wakeups(rig):
    """Threads that mostly sleep and wake each other, on all CPUs."""
    unit = rig.unit("stress")
    _start(unit, stress_ng("--switch 3 --switch-method pipe"), threads=7)
    time.sleep(3)
    unit.freeze()
    yield from _wait_rows(rig.growth(), "runqueue_wait", unit)


@load(*WAITS)
def rivals(rig):
    """Two units that never sleep share one CPU. The rival's share is compared once both have started."""
    victim, rival = rig.unit("victim", cpus=LAST_CPU), rig.unit("rival", cpus=LAST_CPU)
    unborn = rig.read()
    for unit in (rival, victim):
        _start(unit, stress_ng(f"{SPIN} 1"), threads=2)
    time.sleep(1)
    victim.freeze()
    started, delay_at_start = rig.read(), counters.run_delay(victim)
    victim.thaw()
    time.sleep(8)
    victim.freeze()
    rival.freeze()
    ended = rig.read()
    yield from _wait_rows(ended.growth_since(unborn), "preemption_wait", victim)
    ours, delay = ended.growth_since(started), counters.run_delay(victim) - delay_at_start
    taken = ours.value("preemption_wait_taken_seconds_total", unit=victim.name, by_unit=rival.name)
    yield ours.row(
        "preemption_wait",
        "time taken by the rival",
        float(taken),
        seconds(delay),
        "/proc/PID/schedstat",
        most_per_hit=0.01,
    )


@load("cpu_throttle_duration")
def throttling(rig):
    unit = rig.unit("stress")
    _start(unit, stress_ng(f"{SPIN} 2"), threads=3)
    unit.set("cpu.max", "30000 100000")
    time.sleep(4)
    unit.set("cpu.max", "max")
    unit.kill()
    ours, true = rig.growth(), seconds(unit.statistic("cpu.stat", "throttled_usec") / 1e6)
    total = ours.value("cpu_throttle_duration_seconds_sum", unit=unit.name)
    yield ours.row("cpu_throttle_duration", "time", total, true, "cpu.stat throttled_usec", most_per_hit=0.1)


@load("cpu_profile")
def spinning(rig):
    """Only one CPU is busy: emulated CPUs take turns, and a timer that has missed several periods fires once."""
    unit = rig.unit("stress", profiled=True, cpus=FIRST_CPU)
    _start(unit, stress_ng(f"{SPIN} 1"), threads=2)
    time.sleep(10)
    unit.kill()
    ours, true = rig.growth(), seconds(unit.statistic("cpu.stat", "usage_usec") / 1e6)
    sampled = ours.value("cpu_profile_total", unit=unit.name) / SAMPLES_PER_SECOND
    yield ours.row(
        "cpu_profile", "samples / 19", sampled, true, "cpu.stat usage_usec", most_per_hit=1 / SAMPLES_PER_SECOND
    )
